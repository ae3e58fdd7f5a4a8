package manifests

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/postern-project/postern/host/health"
	"github.com/postern-project/postern/host/plaintext"
)

const (
	maxMessage = 1000
	// repeatEvent is less than the hour for which an Event is kept.
	repeatEvent  = 30 * time.Minute
	retryEvent   = 10 * time.Second
	eventTimeout = 3 * time.Second
)

// A reason is that of a fault's Event. The first two are k3s's.
type reason string

const (
	parseFailed reason = "ParseManifestFailed"
	applyFailed reason = "ApplyManifestFailed"
	superseded  reason = "ManifestSuperseded"
)

// quiet is how long a fault must last to be worth an Event: a new kind takes a moment, and so does copying a file to each server.
var quiet = map[reason]time.Duration{applyFailed: 3 * time.Second, superseded: 30 * time.Second}

type fault struct {
	reason          reason
	message, logged string
	announce        time.Time
}

func (c *controller) report(context.Context) []health.Item {
	if items := c.items.Load(); items != nil {
		return slices.Clone(*items)
	}
	return nil
}

// A state is what there is to say of one path. Its reason is empty unless it is a fault.
type state struct {
	reason reason
	detail string
}

func (c *controller) states(known records) map[string]state {
	states, live := map[string]state{}, c.servers.Live()
	for path, err := range c.listing.faults {
		if c.wanted(path) {
			states[path] = state{parseFailed, err.Error()}
		}
	}
	for path, f := range c.files {
		refusal := known[path].admits(c.servers.Self(), f.version, live)
		switch {
		case disables(c.disable, path):
			states[path] = state{detail: "not applied, since disable names it"}
		case c.listing.skipped[path]:
			states[path] = state{detail: "skipped, since there is " + path + skipSuffix}
		case f.unreadable != nil:
			states[path] = state{parseFailed, f.unreadable.Error()}
		case f.hash == "":
			states[path] = state{detail: "still being written"}
		case refusal != nil:
			states[path] = state{superseded, refusal.Error()}
		case f.err != nil:
			states[path] = state{applyFailed, f.err.Error()}
		case f.applied:
			states[path] = state{detail: fmt.Sprintf("applied, objects %d", len(known[path].Objects))}
		default:
			states[path] = state{detail: "waits for its turn"}
		}
	}
	for path, tried := range c.removals {
		if r := known[path]; r.DisabledBy == "" || len(r.Objects) > 0 {
			states[path] = state{applyFailed, "disabled: " + tried.err.Error()}
		}
	}
	return states
}

// publish updates postern status, and then logs each fault that has lasted and makes an Event of it.
func (c *controller) publish(ctx context.Context, known records) {
	states := c.states(known)
	maps.DeleteFunc(c.faults, func(path string, _ *fault) bool { return states[path].reason == "" })
	var items []health.Item
	for _, path := range slices.Sorted(maps.Keys(states)) {
		s := states[path]
		items = append(items, health.Item{Name: plaintext.Line(path, maxMessage), Detail: plaintext.Line(s.detail, maxMessage), Healthy: s.reason == ""})
		switch was := c.faults[path]; {
		case s.reason == "":
		case was == nil || was.reason != s.reason:
			c.faults[path] = &fault{reason: s.reason, message: s.detail, announce: time.Now().Add(quiet[s.reason])}
		case was.message != s.detail:
			if was.message = s.detail; time.Until(was.announce) > quiet[s.reason] {
				was.announce = time.Now().Add(quiet[s.reason])
			}
		}
	}
	c.items.Store(&items)
	for path, f := range c.faults {
		if time.Now().Before(f.announce) {
			continue
		}
		message := f.message
		if !strings.Contains(message, path) || path == "." {
			message = path + ": " + message
		}
		if f.logged != f.message {
			f.logged = f.message
			c.log.Warn("Cannot apply a manifest", "file", path, "error", plaintext.Line(f.message, maxMessage))
		}
		if f.announce = time.Now().Add(repeatEvent); !c.event(ctx, path, corev1.EventTypeWarning, f.reason, message) {
			f.announce = time.Now().Add(retryEvent)
			return
		}
	}
}

// event reports whether it was written.
func (c *controller) event(ctx context.Context, path, kind string, why reason, message string) bool {
	ctx, cancel := context.WithTimeout(ctx, eventTimeout)
	defer cancel()
	now := metav1.Now()
	_, err := c.api.client.CoreV1().Events(metav1.NamespaceSystem).Create(ctx, &corev1.Event{
		ObjectMeta:     metav1.ObjectMeta{GenerateName: "manifest-"},
		InvolvedObject: corev1.ObjectReference{Kind: "Manifest", Namespace: metav1.NamespaceSystem, Name: plaintext.Line(path, 253)},
		Type:           kind, Reason: string(why), Message: plaintext.Line(message, maxMessage),
		Source: corev1.EventSource{Component: "postern", Host: c.servers.Self()}, FirstTimestamp: now, LastTimestamp: now, Count: 1,
	}, metav1.CreateOptions{})
	return err == nil
}
