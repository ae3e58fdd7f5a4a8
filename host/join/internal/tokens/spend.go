package tokens

import (
	"context"
	"errors"
	"net/http"
	"slices"

	"github.com/postern-project/postern/host/join/internal/wire"
	"github.com/postern-project/postern/host/mirror"
)

// Spend holds a join to its token's limits, and counts it in etcd, so that the count is the same on every server.
// The same machine is counted once, or an answer that was lost would use the token up.
func Spend(ctx context.Context, g *TokenGate, by Bearer, request wire.Request) error {
	if by.ID == ServerToken || by.ID == AgentToken {
		return nil
	}
	machine := wire.Hash(request.Node.Name + " " + request.Password)[:24]
	for {
		entry, err := g.tokens.stored.Fetch(ctx, by.ID)
		t := entry.Value
		switch {
		case err != nil:
			return err
		case !entry.Exists():
			return errWrongToken
		case t.NodeName != "" && t.NodeName != request.Node.Name:
			return wire.Refuse(http.StatusForbidden, "the token joins only the node %s; set node-name to that, or use another token", t.NodeName)
		case t.Uses == 0 || slices.Contains(t.UsedBy, machine):
			return nil
		case t.Used >= t.Uses:
			return wire.Refuse(http.StatusUnauthorized, "the token is used up (it had --uses %d); make a new one on a server with: postern token create", t.Uses)
		}
		t.Used, t.UsedBy = t.Used+1, append(t.UsedBy, machine)
		if err := g.tokens.stored.Swap(ctx, by.ID, entry.Revision, t); !errors.Is(err, mirror.ErrChanged) {
			return err
		}
	}
}
