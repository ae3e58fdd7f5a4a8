package admit

import (
	"math/rand/v2"
	"testing"

	"github.com/postern-project/postern/host/join/internal/proof"
	"github.com/postern-project/postern/host/mirror"
)

func TestANameStaysWithItsOwner(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for range 2000 {
		coin := func() bool { return random.IntN(2) == 0 }
		old := mirror.Entry[Record]{Revision: 1, Value: Record{ID: "owner", PasswordHash: proof.Hash("owner's"), Server: coin()}}
		request := Claim{Password: []string{"owner's", "other"}[random.IntN(2)], Server: coin(), OldCA: coin()}
		by := []Claim{{}, {ServerToken: true}, {NodeID: "owner"}, {NodeID: "other"}}[random.IntN(4)]
		request.NodeID, request.ServerToken = by.NodeID, by.ServerToken
		next, err := nextRecord(old, request)

		owner := by.NodeID == "owner" && (!request.OldCA || request.Password == "owner's") || (by.NodeID == "" && request.Password == "owner's")
		rebuilt := by.ServerToken && request.Server && old.Value.Server
		switch {
		case (err == nil) != (owner || rebuilt):
			t.Fatalf("%+v by %+v on %+v: %v", request, by, old, err)
		case err == nil && (next.ID == "owner") != owner:
			t.Fatalf("%+v by %+v: the former certificates hold: %v", request, by, next.ID == "owner")
		case next.Server && !old.Value.Server && !by.ServerToken:
			t.Fatalf("%+v became a server without the server token", request)
		}
	}
}
