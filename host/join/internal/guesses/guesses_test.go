package guesses

import (
	"fmt"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"
)

func TestGuessingIsSlowedForOneAddressAlone(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var g Limiter
		try := func(remote string, wrong bool) bool {
			settle, allowed := g.Begin(t.Context(), remote)
			if allowed {
				settle(wrong)
			}
			return allowed
		}
		var tried atomic.Int32
		var all sync.WaitGroup
		for i := range 5 * Burst {
			all.Go(func() {
				if try(fmt.Sprintf("[2001:db8::%x]:1", i), true) {
					tried.Add(1)
				}
			})
			if !try("192.0.2.1:1", false) {
				t.Error("a right token was held back")
			}
		}
		if all.Wait(); tried.Load() < Burst || tried.Load() > Burst+int32(MaxWait/time.Second) {
			t.Errorf("%d guesses were tried in %s", tried.Load(), MaxWait)
		}
		if time.Sleep(time.Second); !try("[2001:db8::1]:1", false) {
			t.Error("the address is still shut out")
		}
	})
}
