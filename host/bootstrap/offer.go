package bootstrap

import (
	"context"
	"errors"
	"log/slog"

	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/host/token"
)

// OfferPath is the supervisor route that answers with an Offer, to the server token alone.
const OfferPath = "/v1-postern/bootstrap"

// An Offer is what a server needs to join a cluster.
type Offer struct {
	Sealed   []byte   `json:"sealed"`
	Settings Settings `json:"settings"`
	// Endpoints are the client URLs of the voting members. It is empty if the datastore is external.
	Endpoints []string `json:"endpoints,omitempty"`
}

func fetch(context.Context, *config.Config, token.Token, *slog.Logger) (*Identity, error) {
	return nil, errors.New("this build cannot join another server")
}
