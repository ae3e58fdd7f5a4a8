package join

import (
	"context"
	"errors"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/postern-project/postern/host/join/internal/guesses"
	"github.com/postern-project/postern/host/pki"
	"github.com/postern-project/postern/host/token"
)

func tryToken(g *TokenGate, password string) error {
	r := httptest.NewRequest(http.MethodGet, "/", nil)
	r.SetBasicAuth(token.AgentUser, password)
	return g.Check(r)
}

func TestWrongTokensFromTheSameAddressLockOutNoRightOne(t *testing.T) {
	for password, longest := range map[string]time.Duration{token.NewPassword(): 0, "guessable": guesses.MaxWait} {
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
		for range 3 * guesses.Burst {
			if refusal := asRefusal(tryToken(g, "abcdefgh."+token.NewPassword())); refusal.Status != http.StatusServiceUnavailable {
				t.Fatalf("got %d: %v", refusal.Status, refusal)
			}
		}
	})
}
