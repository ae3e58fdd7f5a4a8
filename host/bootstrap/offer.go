package bootstrap

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"time"

	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/host/internal/retry"
	"github.com/postern-project/postern/host/internal/webproxy"
	"github.com/postern-project/postern/host/join"
	"github.com/postern-project/postern/host/token"
)

// OfferPath is the supervisor route that answers with an Offer, to the server token alone.
const OfferPath = "/v1-postern/bootstrap"

const (
	maxOfferSize = 1 << 20
	fetchTimeout = 20 * time.Second
)

// An Offer is what a server needs to join a cluster.
type Offer struct {
	Sealed   []byte   `json:"sealed"`
	Settings Settings `json:"settings"`
	// Endpoints are the client URLs of the voting members. It is empty if the datastore is external.
	Endpoints []string `json:"endpoints,omitempty"`
}

// fetch waits for the server at cfg.Server, since servers are often started all at once.
func fetch(ctx context.Context, cfg *config.Config, secret token.Token, log *slog.Logger) (*Identity, error) {
	if address, err := join.Address(cfg.Server); err == nil {
		webproxy.Exempt(address)
	}
	policy := retry.Policy{Pause: time.Second, Final: join.Final, Log: log.With("server", cfg.Server), Warning: "Waiting for the server to join"}
	offer, err := retry.Until(ctx, policy, func() (Offer, error) { return askOffer(ctx, cfg.Server, secret) })
	if err != nil {
		return nil, err
	}
	return accept(offer, cfg, secret)
}

func askOffer(ctx context.Context, server string, secret token.Token) (offer Offer, err error) {
	ctx, cancel := context.WithTimeout(ctx, fetchTimeout)
	defer cancel()
	client, err := join.Learn(ctx, server, secret)
	if err != nil {
		return offer, err
	}
	response, err := client.Do(ctx, http.MethodGet, OfferPath, nil)
	if err != nil {
		return offer, fmt.Errorf("join %s: %w", client.Address, err)
	}
	defer response.Body.Close()
	err = json.NewDecoder(io.LimitReader(response.Body, maxOfferSize)).Decode(&offer)
	return offer, err
}

func accept(offer Offer, cfg *config.Config, secret token.Token) (*Identity, error) {
	if len(offer.Endpoints) == 0 {
		return nil, fmt.Errorf("datastore-endpoint is unset here, but %s uses an external etcd; give this server the same", cfg.Server)
	}
	if differences := SettingsOf(cfg).Differences(offer.Settings, "at "+cfg.Server); differences != "" {
		return nil, fmt.Errorf("%s; all servers must agree, so give the same here", differences)
	}
	id, err := Unseal(offer.Sealed, secret)
	if err != nil {
		return nil, fmt.Errorf("join %s: %w", cfg.Server, err)
	}
	id.Offer = &offer
	return id, nil
}
