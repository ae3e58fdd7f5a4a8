package datastore

import (
	"context"
	"encoding/json"
	"errors"
	"net/http"

	"github.com/postern-project/postern/host/bootstrap"
)

// ServeOffer tells a server how to join. Admit nothing but the server token to it.
func (s *Store) ServeOffer(w http.ResponseWriter, r *http.Request) {
	ctx, cancel := context.WithTimeout(r.Context(), requestTimeout)
	defer cancel()
	sealed, err := bootstrap.Stored(ctx, s.client)
	if err != nil || sealed == nil {
		http.Error(w, "this server's etcd has no quorum; if this lasts, "+lostQuorumAdvice, http.StatusServiceUnavailable)
		return
	}
	offer := bootstrap.Offer{Sealed: sealed, Settings: bootstrap.SettingsOf(s.live.Current())}
	if m, err := s.started(); err == nil {
		offer.Endpoints = m.voterEndpoints()
	} else if !errors.Is(err, ErrExternal) {
		http.Error(w, err.Error(), http.StatusServiceUnavailable)
		return
	}
	w.Header().Set("Content-Type", "application/json")
	_ = json.NewEncoder(w).Encode(offer) // a joiner that gets half of it asks again
}
