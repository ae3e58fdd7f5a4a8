package metricsapi

import (
	"context"
	"log/slog"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/dynamic"
)

type alone struct{}

func (alone) Self() string   { return "a" }
func (alone) Live() []string { return []string{"a"} }

type deletions struct {
	dynamic.ResourceInterface

	count int
}

func (d *deletions) Delete(context.Context, string, metav1.DeleteOptions, ...string) error {
	d.count++
	return nil
}

func TestAnAPIServiceThatStaysUnavailableIsWithdrawn(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		deleted := &deletions{}
		r := &registrar{objects: objects{apiServices: deleted}, servers: alone{}, log: slog.New(slog.DiscardHandler)}
		var state term
		step := func(wait time.Duration, seen *apiService) {
			time.Sleep(wait)
			r.seen = seen
			if err := r.reconcile(t.Context(), &state); err != nil {
				t.Fatal(err)
			}
		}
		available := &apiService{backend: namespace + "/" + serviceName}
		failing := &apiService{backend: available.backend, unavailable: "FailedDiscoveryCheck"}
		theirs := &apiService{backend: "kube-system/metrics-server", unavailable: "MissingEndpoints"}
		for _, seen := range []*apiService{failing, available, failing, theirs, theirs, theirs} {
			step(unavailableFor, seen)
		}
		if deleted.count > 0 {
			t.Fatal("a passing fault, or another's APIService, was enough")
		}
		for i, absence := range []time.Duration{minAbsence, 2 * minAbsence} {
			step(time.Second, failing)
			step(unavailableFor, failing)
			step(absence-time.Second, nil) // with no client, registering now would panic
			if deleted.count != i+1 || time.Until(state.absentUntil) != time.Second || !strings.Contains(state.withdrawn.Error(), "FailedDiscoveryCheck") {
				t.Fatalf("%d deletions, and %+v", deleted.count, state)
			}
		}
	})
}
