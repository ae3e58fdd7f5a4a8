package supervisor

import (
	"crypto/tls"
	"fmt"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"sync"
	"testing"
)

func TestNodesInLongPollsLeaveTheRoomOfStrangers(t *testing.T) {
	donor := httptest.NewTLSServer(nil)
	donor.Close()
	waiting := make(chan struct{})
	poll := http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		Authenticated(r, r.URL.RawQuery)
		waiting <- struct{}{}
		<-r.Context().Done()
	})
	options := Options{Address: "127.0.0.1:0", Certificate: func() *tls.Certificate { return &donor.TLS.Certificates[0] }}
	s := New(options, []Route{{Pattern: "/poll", Handler: poll}}, slog.New(slog.DiscardHandler))
	s.pending.sourceLimit = 2
	if err := s.Start(); err != nil {
		t.Fatal(err)
	}
	var polls sync.WaitGroup
	defer polls.Wait()
	defer s.Close()
	client := &http.Client{Transport: Transport(&tls.Config{InsecureSkipVerify: true})}
	const nodes = 10
	ended := make(chan error, nodes)
	for node := range nodes {
		polls.Go(func() {
			_, err := client.Get(fmt.Sprintf("https://%s/poll?%d", s.Addr(), node))
			ended <- err
		})
		select {
		case <-waiting:
		case err := <-ended:
			t.Fatalf("with %d nodes waiting, a poll ended: %v", node, err)
		}
	}
}
