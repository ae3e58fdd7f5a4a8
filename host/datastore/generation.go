package datastore

import (
	"context"
	"encoding/json"
	"fmt"
	"sync"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
)

const generationKey = "/postern/lineage"

// A Generation tells apart the etcd clusters that have held one Kubernetes cluster's data. Each reset begins a new one.
type Generation struct {
	ID     string    `json:"id"` // etcd's cluster ID
	Began  time.Time `json:"began"`
	Server string    `json:"server"` // where it began
	// Reset is false for a cluster that began empty, which must never displace one with data.
	Reset bool `json:"reset,omitempty"`
}

func (l Generation) supersedes(other Generation) bool {
	return l.Reset && other.ID != "" && l.ID != other.ID && l.Began.After(other.Began)
}

// readGeneration asks one member for what it has, so that it needs no quorum, and fails at once without a connection.
func readGeneration(ctx context.Context, client *clientv3.Client) (generation Generation, err error) {
	resp, err := pb.NewKVClient(client.ActiveConnection()).Range(ctx, &pb.RangeRequest{Key: []byte(generationKey), Serializable: true})
	if err == nil && len(resp.Kvs) > 0 {
		err = json.Unmarshal(resp.Kvs[0].Value, &generation)
	}
	return generation, err
}

// ensureGeneration returns the stored Generation, after beginning a new one if that belongs to another cluster ID.
func ensureGeneration(ctx context.Context, kv clientv3.KV, id, server string, known Generation) (Generation, error) {
	resp, err := kv.Get(ctx, generationKey)
	if err != nil {
		return Generation{}, err
	}
	var stored Generation
	if len(resp.Kvs) > 0 && json.Unmarshal(resp.Kvs[0].Value, &stored) == nil && stored.ID == id {
		return stored, nil
	}
	next := Generation{ID: id, Began: time.Now().UTC().Truncate(time.Second), Server: server, Reset: stored.ID != "" || known.ID != ""}
	// The order must hold on a host whose clock is behind.
	for _, before := range []Generation{stored, known} {
		if !next.Began.After(before.Began) {
			next.Began = before.Began.Add(time.Second)
		}
	}
	_, err = kv.Put(ctx, generationKey, encode(next))
	return next, err
}

// checkGeneration disables this member if a former peer has moved on to a newer
// cluster. etcd would keep the two apart by itself, but two old peers could
// form a quorum and serve the old data beside the new.
func (m *member) checkGeneration(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, probeTimeout)
	defer cancel()
	found := make([]Generation, len(m.state.Peers))
	var probes sync.WaitGroup
	for i, endpoint := range m.state.Peers {
		probes.Go(func() {
			if client, err := m.dial(endpoint); err == nil {
				defer client.Close()
				found[i], _ = readGeneration(ctx, client) // a peer that is down is skipped
			}
		})
	}
	probes.Wait()
	for _, generation := range found {
		if generation.supersedes(m.state.Generation) {
			return m.disable(m.superseded(generation))
		}
	}
	return nil
}

func (m *member) superseded(by Generation) error {
	return fmt.Errorf("the cluster was reset on %s at %s, and this server still has the data from before; "+
		"to rejoin, move %s away and start with server set to a running server", by.Server, by.Began.Format(time.RFC3339), m.dir.Etcd())
}
