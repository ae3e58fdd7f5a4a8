//go:build linux

package datastore

import (
	"context"
	"flag"
	"fmt"
	"math/rand/v2"
	"strconv"
	"sync"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/postern-project/postern/integration/lab"
)

var restarts = flag.Int("restarts", 4, "how often TestALoneServerAlwaysRestarts restarts its server")

// restartsPerCluster keeps most restarts on a young log, which etcd replays from
// its first entry, and still lets each cluster pass its first snapshot on disk.
const restartsPerCluster = 250

// Each round waits for etcd and the CA keys, but not for the API server. It checks the last acknowledged
// write, writes and compacts, and ends the server while writes are in flight: every other time with kill -9.
func TestALoneServerAlwaysRestarts(t *testing.T) {
	t.Parallel()
	l, random := lab.New(t), rand.New(rand.NewPCG(5, 6))
	var (
		server       *lab.Server
		acknowledged int
	)
	for round, done := 0, 0; done < *restarts; round++ {
		if round%(restartsPerCluster+1) == 0 {
			server, acknowledged = l.Host(t, fmt.Sprint("server-", round)).StartServer(t, bare...), 0
		} else {
			server.Restart(t)
			done++
		}
		server.WaitLog(t, etcdReady)
		lab.Eventually(t, "the server's port", func() error { return connect(t, server.Host, server.Host.Address(6443)) })
		ctx, cancel := context.WithTimeout(t.Context(), lab.WaitLimit)
		client := server.Host.Etcd(t)
		resp, err := client.Get(ctx, "/soak")
		must(t, err)
		if acknowledged > 0 {
			// The write that was in flight may have been stored too.
			if stored, _ := strconv.Atoi(string(resp.Kvs[0].Value)); stored < acknowledged {
				t.Fatalf("restart %d has write %d, but %d was acknowledged", done, stored, acknowledged)
			}
		}
		write := func() error {
			_, err := client.Put(ctx, "/soak", strconv.Itoa(acknowledged+1))
			if err == nil {
				acknowledged++
			}
			return err
		}
		for range 20 + random.IntN(40) {
			must(t, write())
		}
		_, err = client.Compact(ctx, resp.Header.Revision+10, clientv3.WithCompactPhysical())
		must(t, err)
		var writer sync.WaitGroup
		writer.Go(func() {
			for write() == nil {
			}
		})
		if done%2 == 0 {
			server.Kill(t)
		} else if code := server.Stop(t); code != 0 {
			t.Fatalf("restart %d: the server exited with status %d", done, code)
		}
		cancel()
		writer.Wait()
		_ = client.Close()
		if done > 0 && done%100 == 0 {
			t.Logf("%s: %d restarts", time.Now().Format(time.TimeOnly), done)
		}
	}
}
