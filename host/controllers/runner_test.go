package controllers_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"net/url"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"go.uber.org/fx"
	"go.uber.org/fx/fxtest"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/kubernetes/fake"
	k8stesting "k8s.io/client-go/testing"

	"github.com/postern-project/postern/host/controllers"
)

var quiet = slog.New(slog.DiscardHandler)

type registerFunc func(*controllers.Registry) error

func (registerFunc) Name() string                             { return "probe" }
func (f registerFunc) Register(r *controllers.Registry) error { return f(r) }

func pod(name string, uid types.UID) *corev1.Pod {
	return &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: "default", Name: name, UID: uid}}
}

func watchPods(r *controllers.Registry, h controllers.Handler[*corev1.Pod]) error {
	return controllers.Watch(r, r.Client().CoreV1().Pods(""), func(p *corev1.Pod) *corev1.Pod { return p }, h)
}

func start(t *testing.T, p controllers.Params) *controllers.Runner {
	t.Helper()
	runner, err := controllers.NewRunner(p)
	if err != nil {
		t.Fatal(err)
	}
	runner.Start()
	t.Cleanup(func() {
		if err := runner.Stop(context.Background()); err != nil {
			t.Error(err)
		}
	})
	return runner
}

// One controller is slow to register and another slow to handle, in each
// position. Time is the bubble's, so the sleeps cost nothing.
func TestSyncedMeansThatEveryHandlerHasSeenTheFirstList(t *testing.T) {
	const controllerCount, objects = 4, 3
	for seed := range uint64(24) {
		synctest.Test(t, func(t *testing.T) {
			client := fake.NewSimpleClientset(pod("a", "1"), pod("b", "2"), &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: "edge"}})
			var seen [controllerCount]atomic.Int32
			var runner *controllers.Runner
			options := []fx.Option{controllers.Module}
			for i := range controllerCount {
				note := func() {
					if i == 1 {
						time.Sleep(time.Minute)
					}
					seen[i].Add(1)
				}
				c := registerFunc(func(r *controllers.Registry) error {
					if i == 0 {
						time.Sleep(time.Hour)
					}
					if early := client.Actions(); len(early) > 0 {
						t.Errorf("seed %d: an informer ran before controller %d had registered: %v", seed, i, early[0])
					}
					return errors.Join(
						r.Nodes(controllers.Handler[*corev1.Node]{Set: func(*corev1.Node) { note() }}),
						watchPods(r, controllers.Handler[*corev1.Pod]{Set: func(*corev1.Pod) { note() }}))
				})
				options = append(options, fx.Provide(func() controllers.Out { return controllers.Out{Controller: c} }))
			}
			rand.New(rand.NewPCG(seed, 0)).Shuffle(len(options), func(i, j int) { options[i], options[j] = options[j], options[i] })
			app := fxtest.New(t, fx.NopLogger, fx.Supply(quiet), fx.Provide(func() kubernetes.Interface { return client }),
				fx.Options(options...), fx.Populate(&runner))
			defer app.RequireStart().RequireStop()
			select {
			case <-runner.Synced():
			case <-time.After(time.Hour):
				t.Fatalf("seed %d: never synced", seed)
			}
			for i := range seen {
				if got := seen[i].Load(); got != objects {
					t.Errorf("seed %d: synced when controller %d had seen %d of %d objects", seed, i, got, objects)
				}
			}
		})
	}
}

func TestLateRegistrationFailsLoudly(t *testing.T) {
	var logged bytes.Buffer
	var kept *controllers.Registry
	_, err := controllers.NewRunner(controllers.Params{
		Log:         slog.New(slog.NewTextHandler(&logged, nil)),
		Client:      fake.NewSimpleClientset(),
		Controllers: []controllers.Controller{registerFunc(func(r *controllers.Registry) error { kept = r; return nil })},
	})
	if err != nil {
		t.Fatal(err)
	}
	late := []error{
		kept.Nodes(controllers.Handler[*corev1.Node]{}),
		watchPods(kept, controllers.Handler[*corev1.Pod]{}),
		kept.Go(func(context.Context) {}),
		kept.Lead(func(context.Context) {}),
	}
	for i, err := range late {
		if !errors.Is(err, controllers.ErrSealed) || !strings.Contains(err.Error(), "probe") {
			t.Errorf("registration %d: got %v, want ErrSealed naming the controller", i, err)
		}
	}
	if got := strings.Count(logged.String(), "level=ERROR"); got != len(late) {
		t.Errorf("logged %d errors, want %d:\n%s", got, len(late), &logged)
	}
}

func TestFailedRegistrationNamesTheController(t *testing.T) {
	for want, c := range map[string]registerFunc{
		"broken":       func(*controllers.Registry) error { return errors.New("broken") },
		"no elections": func(r *controllers.Registry) error { return r.Lead(func(context.Context) {}) },
	} {
		_, err := controllers.NewRunner(controllers.Params{Log: quiet, Client: fake.NewSimpleClientset(), Controllers: []controllers.Controller{c}})
		if err == nil || !strings.Contains(err.Error(), want) || !strings.Contains(err.Error(), "probe") {
			t.Errorf("got %v, want an error with %q and the controller's name", err, want)
		}
	}
}

func TestSyncFollowsALateAPIServerWithoutBackingOff(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		client, up := fake.NewSimpleClientset(), time.Now().Add(5*time.Minute)
		client.PrependReactor("list", "*", func(k8stesting.Action) (bool, runtime.Object, error) {
			return time.Now().Before(up), nil, &url.Error{Op: "Get", Err: syscall.ECONNREFUSED}
		})
		var workBegan time.Time
		runner := start(t, controllers.Params{Log: quiet, Client: client, Controllers: []controllers.Controller{
			registerFunc(func(r *controllers.Registry) error { return r.Go(func(context.Context) { workBegan = time.Now() }) }),
		}})
		<-runner.Synced()
		synctest.Wait()
		if lag := workBegan.Sub(up); lag < 0 || lag > time.Second {
			t.Errorf("work began %v after the API server, want within a second", lag)
		}
	})
}

func TestReplacedObjectIsDeletedBeforeItsSuccessorIsSet(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		client := fake.NewSimpleClientset(pod("web", "old"))
		var events []string
		note := func(verb string) func(*corev1.Pod) {
			return func(p *corev1.Pod) { events = append(events, fmt.Sprint(verb, " ", p.UID)) }
		}
		start(t, controllers.Params{Log: quiet, Client: client, Controllers: []controllers.Controller{
			registerFunc(func(r *controllers.Registry) error {
				return watchPods(r, controllers.Handler[*corev1.Pod]{Set: note("set"), Delete: note("delete")})
			}),
		}})
		time.Sleep(time.Second)
		pods := client.CoreV1().Pods("default")
		_, err := pods.Update(t.Context(), pod("web", "new"), metav1.UpdateOptions{})
		if err := errors.Join(err, pods.Delete(t.Context(), "web", metav1.DeleteOptions{})); err != nil {
			t.Fatal(err)
		}
		synctest.Wait()
		if want := []string{"set old", "delete old", "set new", "delete new"}; !slices.Equal(events, want) {
			t.Errorf("got %q, want %q", events, want)
		}
	})
}

// terms is an Elector whose every term lasts a minute.
type terms struct{}

func (terms) Lead(ctx context.Context, work func(context.Context)) {
	for ctx.Err() == nil {
		term, cancel := context.WithTimeout(ctx, time.Minute)
		work(term)
		cancel()
	}
}

func TestLeaderWorkRunsOnceInEachTermAndStopWaitsForIt(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var mu sync.Mutex
		began, ended := 0, 0
		count := func(n *int) { mu.Lock(); *n++; mu.Unlock() }
		runner := start(t, controllers.Params{Log: quiet, Client: fake.NewSimpleClientset(), Elector: terms{}, Controllers: []controllers.Controller{
			registerFunc(func(r *controllers.Registry) error {
				return r.Lead(func(term context.Context) {
					count(&began)
					<-term.Done()
					time.Sleep(time.Second)
					count(&ended)
				})
			}),
		}})
		time.Sleep(150 * time.Second)
		if err := runner.Stop(t.Context()); err != nil || began != 3 || ended != 3 {
			t.Errorf("after two and a half terms: %d began, %d ended, error %v; want 3 and 3", began, ended, err)
		}
	})
}
