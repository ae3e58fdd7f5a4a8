//go:build !tunnelonly

package join

import (
	"context"
	"errors"
	"net/http"
	"slices"
	"time"

	"github.com/postern-project/postern/host/join/internal/admit"
	"github.com/postern-project/postern/host/join/internal/proof"
	"github.com/postern-project/postern/host/mirror"
)

// spend holds a join to its token's limits, and counts it in etcd, so that the count is the same on every server.
// The same machine is counted once, or an answer that was lost would use the token up.
func (g *TokenGate) spend(ctx context.Context, by credential, request Request) error {
	if by.tokenID == admit.ServerToken || by.tokenID == admit.AgentToken {
		return nil
	}
	machine := proof.Hash(request.Node.Name + " " + request.Password)[:24]
	for {
		entry, err := g.tokens.stored.Fetch(ctx, by.tokenID)
		t := entry.Value
		switch {
		case err != nil:
			return err
		case !entry.Exists():
			return errWrongToken
		case t.NodeName != "" && t.NodeName != request.Node.Name:
			return refuse(http.StatusForbidden, "the token joins only the node %s; set node-name to that, or use another token", t.NodeName)
		case t.Uses == 0 || slices.Contains(t.UsedBy, machine):
			return nil
		case t.Used >= t.Uses:
			return refuse(http.StatusUnauthorized, "the token is used up (it had --uses %d); make a new one on a server with: postern token create", t.Uses)
		}
		t.Used, t.UsedBy = t.Used+1, append(t.UsedBy, machine)
		if err := g.tokens.stored.Swap(ctx, by.tokenID, entry.Revision, t); !errors.Is(err, mirror.ErrChanged) {
			return err
		}
	}
}

// usable reports whether the token would join one more machine, or might.
func (t *Tokens) usable(ctx context.Context, id string) bool {
	entry, err := t.stored.Fetch(ctx, id)
	return err != nil || entry.Exists() && entry.Value.Usable(time.Now())
}
