// Package denylist holds the names of the nodes that were revoked, and says which credentials that ends.
//
// A node's API certificates carry a group with its name. Those of a machine that took over
// a revoked name also carry that revocation's epoch, and all others for the name are denied.
package denylist

import (
	"fmt"
	"log/slog"
	"strings"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"k8s.io/apimachinery/pkg/types"

	"github.com/postern-project/postern/host/mirror"
)

const (
	// NodeGroup and the node's name make a group that is in each of its client certificates.
	NodeGroup  = "postern:node:"
	epochGroup = "postern:epoch:"
	// MaxCondition stays below the 100,000 characters that the API server takes in an expression.
	MaxCondition = 90_000
)

// An Entry is the latest revocation of one name.
type Entry struct {
	Name  string    `json:"name"`
	Epoch string    `json:"epoch"`
	Time  time.Time `json:"time"`
	// NodeUIDs end the tokens of the pods that ran there.
	NodeUIDs []types.UID `json:"nodeUIDs,omitempty"`
	// PasswordHashes keep the machines from joining again by themselves, with a token on their disk.
	PasswordHashes []string `json:"passwordHashes,omitempty"`
	// Secrets and JoinedWith are kept for a command that is run again after the pods and the record have gone.
	Secrets    []string `json:"secrets,omitempty"`
	JoinedWith string   `json:"joinedWith,omitempty"`
	// TokenSerial tells whether that token has since been replaced.
	TokenSerial int64 `json:"tokenSerial,omitempty"`
}

// List holds the entries by name.
type List = mirror.Map[Entry]

// New returns a List whose copy is empty until it is attached.
func New(client *clientv3.Client, log *slog.Logger) *List {
	return mirror.New[Entry](client, "/postern/revoked/", log)
}

// Groups returns the groups for a node's client certificates. Epoch is empty for a name that was never revoked.
func Groups(name, epoch string) []string {
	if epoch == "" {
		return []string{NodeGroup + name}
	}
	return []string{NodeGroup + name, epochGroup + epoch}
}

// Probe returns a user who is denied once the API server has loaded the Condition of that revision.
func Probe(revision int64) string { return fmt.Sprint("postern:probe:", revision) }

// Condition returns a CEL expression that is true of the requests to deny. A kube-proxy
// certificate that names no node is among them, since it may be from any disk.
func Condition(entries []Entry, revision int64) string {
	var names, epochs, uids []string
	for _, e := range entries {
		names, epochs = append(names, fmt.Sprintf("%q", e.Name)), append(epochs, fmt.Sprintf("%q", epochGroup+e.Epoch))
		for _, uid := range e.NodeUIDs {
			uids = append(uids, fmt.Sprintf("%q", uid))
		}
	}
	const kubelet, nodeUID = "system:node:", "authentication.kubernetes.io/node-uid"
	return fmt.Sprintf(`request.user == %[1]q || (request.user.startsWith(%[2]q) || request.user == "system:kube-proxy"
  ? (request.user.startsWith(%[2]q) ? [request.user.substring(%[3]d)] : request.groups.filter(g, g.startsWith(%[4]q)).map(g, g.substring(%[5]d)))
    .all(name, name in [%[6]s]) && !request.groups.exists(g, g in [%[7]s])
  : %[8]q in request.extra && request.extra[%[8]q].exists(uid, uid in [%[9]s]))`,
		Probe(revision), kubelet, len(kubelet), NodeGroup, len(NodeGroup), strings.Join(names, ","), strings.Join(epochs, ","),
		nodeUID, strings.Join(append(uids, `""`), ","))
}
