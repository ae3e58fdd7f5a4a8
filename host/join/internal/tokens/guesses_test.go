package tokens

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/postern-project/postern/host/join/internal/wire"
	"github.com/postern-project/postern/host/pki"
	"github.com/postern-project/postern/host/token"
)

func TestGuessingIsSlowedForOneAddressAlone(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var g guesses
		try := func(remote string, wrong bool) bool {
			settle, allowed := g.begin(t.Context(), remote)
			if allowed {
				settle(wrong)
			}
			return allowed
		}
		var tried atomic.Int32
		var all sync.WaitGroup
		for i := range 5 * wrongBurst {
			all.Go(func() {
				if try(fmt.Sprintf("[2001:db8::%x]:1", i), true) {
					tried.Add(1)
				}
			})
			if !try("192.0.2.1:1", false) {
				t.Error("a right token was held back")
			}
		}
		if all.Wait(); tried.Load() < wrongBurst || tried.Load() > wrongBurst+int32(maxWait/time.Second) {
			t.Errorf("%d guesses were tried in %s", tried.Load(), maxWait)
		}
		if time.Sleep(time.Second); !try("[2001:db8::1]:1", false) {
			t.Error("the address is still shut out")
		}
	})
}

func tryToken(g *TokenGate, password string) error {
	r := httptest.NewRequest(http.MethodGet, "/", nil)
	r.SetBasicAuth(token.AgentUser, password)
	return g.Check(r)
}

func TestWrongTokensFromTheSameAddressLockOutNoRightOne(t *testing.T) {
	for password, longest := range map[string]time.Duration{token.NewPassword(): 0, "guessable": maxWait} {
		synctest.Test(t, func(t *testing.T) {
			g := NewTokenGate(token.Secrets{Agent: password}, nil, slog.New(slog.DiscardHandler))
			guessing, stop := context.WithCancel(t.Context())
			var guessers sync.WaitGroup
			for range 5 {
				guessers.Go(func() {
					for guessing.Err() == nil {
						if tryToken(g, "wrong") == nil {
							t.Error("a wrong token was admitted")
						}
					}
				})
			}
			synctest.Wait()
			began := time.Now()
			if err := tryToken(g, password); err != nil || time.Since(began) > longest {
				t.Errorf("a token of %d bytes: %v after %s", len(password), err, time.Since(began))
			}
			stop()
			guessers.Wait()
		})
	}
}

type downKV struct{ clientv3.KV }

func (downKV) Get(context.Context, string, ...clientv3.OpOption) (*clientv3.GetResponse, error) {
	return nil, errors.New("no leader")
}

func TestAnEtcdThatIsDownIsNeverTheTokensFault(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		log := slog.New(slog.DiscardHandler)
		stored := NewTokens(&clientv3.Client{KV: downKV{}}, &pki.Authorities{Server: &pki.CA{}}, log)
		g := NewTokenGate(token.Secrets{Agent: token.NewPassword()}, stored, log)
		for range 3 * wrongBurst {
			if refusal := wire.AsRefusal(tryToken(g, "abcdefgh."+token.NewPassword())); refusal.Status != http.StatusServiceUnavailable {
				t.Fatalf("got %d: %v", refusal.Status, refusal)
			}
		}
	})
}
