package policy

import (
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/host/policy/sandbox"
	w "github.com/postern-project/postern/host/policy/wasmtest"
	"github.com/postern-project/postern/sdk"
	"github.com/postern-project/postern/sdk/sdktest"
)

func TestRateIsCountedAcrossInstancesAndReloads(t *testing.T) {
	r := newRig(t)
	limited, request := sdk.Pass().AtMost(50, 1000*time.Hour, "shop"), sdktest.To("192.0.2.7:443")
	r.write("rate.wasm", w.Answering(limited).Binary())
	r.configure("rate", func(p *config.Policy) { p.Existing = config.ExistingClose })
	for range 100 {
		r.Explain(request)
	}
	var admitted atomic.Int32
	var all sync.WaitGroup
	for range 200 {
		all.Go(func() {
			if r.Decide(request).Action == sdk.ActionDirect {
				admitted.Add(1)
			}
		})
	}
	all.Wait()
	if admitted.Load() != 50 {
		t.Errorf("%d of 200 were admitted, want 50", admitted.Load())
	}
	limited.Reason = "a new version"
	r.write("rate.wasm", w.Answering(limited).Binary())
	r.Reload()
	if v := r.Decide(request); v.Module != "rate" || v.String() != "deny: over the rate limit of 50 per 1000h0m0s for shop" {
		t.Errorf("after a reload: %s from %s", v, v.Module)
	}
	if _, mustClose := r.Recheck(request); mustClose {
		t.Error("a rate that is used up closes an open connection")
	}
}

func TestLimitsRefillAndAreBounded(t *testing.T) {
	var l limits
	now := time.Now()
	ask := func(key string) string {
		return l.apply(sandbox.Answer{Decision: sdk.Pass().AtMost(2, time.Minute, key)}, now).Action.String()
	}
	if got := fmt.Sprintln(ask("a"), ask("a"), ask("a"), ask("b")); got != "pass pass deny pass\n" {
		t.Errorf("at once: %s", got)
	}
	now = now.Add(30 * time.Second)
	if got := fmt.Sprintln(ask("a"), ask("a")); got != "pass deny\n" {
		t.Errorf("after half the period: %s", got)
	}
	for i := range 2 * maxLimits {
		ask(fmt.Sprint(i))
	}
	if got := fmt.Sprintln(len(l.buckets), ask("a"), ask("new")); got != fmt.Sprintln(maxLimits, "deny deny") {
		t.Errorf("after a flood of keys: %s", got)
	}
	if now = now.Add(time.Minute); ask("new") != "pass" {
		t.Error("idle keys still take room")
	}
}

func TestSenselessLimitFailsTheModule(t *testing.T) {
	r := newRig(t)
	for _, d := range []sdk.Decision{
		sdk.Pass().AtMost(0, time.Second, "a"), sdk.Pass().AtMost(1, -time.Second, ""), sdk.Pass().AtMost(1<<31, time.Second, ""),
		sdk.Pass().AtMost(1, time.Second, strings.Repeat("k", 257)), sdk.Pass().AtMost(1, time.Second, "a\r\nb"),
	} {
		r.write("rate.wasm", w.Answering(d).Binary())
		r.Reload()
		if v := r.Decide(sdktest.To("192.0.2.7:443")); v.Err == nil || !strings.Contains(v.Err.Error(), "limit") {
			t.Errorf("%q gave %s", d, v)
		}
	}
}

func TestEveryActionIsCounted(t *testing.T) {
	r := newRig(t)
	r.write("relay.wasm", w.Answering(sdk.Relay("")).Binary())
	r.Reload()
	if v := r.Decide(sdktest.To("192.0.2.7:443")); v.Action != sdk.ActionRelay || r.Status()[0].Answers["relay"] != 1 {
		t.Errorf("got %s, and the counts %v", v, r.Status()[0].Answers)
	}
}
