package encryption

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"path"
	"strings"
	"sync"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"golang.org/x/sync/errgroup"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/postern-project/postern/host/internal/cmdline"
	"github.com/postern-project/postern/host/internal/keyring"
)

const (
	// pageSize bounds memory, since a Secret may hold a megabyte.
	pageSize    = 64
	writers     = 8
	maxFailures = 10
	callTimeout = 40 * time.Second
)

// survey reads etcd itself, since the API does not tell how a Secret is stored. It counts the
// Secrets under each key, with "" for the clear, and lists those that are not under active.
func (c cluster) survey(ctx context.Context, active string) (counts map[string]int, behind []types.NamespacedName, _ error) {
	prefix := path.Join("/", cmp.Or(cmdline.Parse(c.Config.KubeAPIServerArg).Value("etcd-prefix"), "registry"), "secrets") + "/"
	counts = map[string]int{}
	for from, more := prefix, true; more; {
		reading, cancel := context.WithTimeout(ctx, callTimeout)
		page, err := c.Etcd.Get(reading, from, clientv3.WithRange(clientv3.GetPrefixRangeEnd(prefix)), clientv3.WithLimit(pageSize))
		if cancel(); err != nil {
			return nil, nil, fmt.Errorf("read the Secrets in etcd: %w", err)
		}
		for _, kv := range page.Kvs {
			key := keyring.KeyOf(kv.Value)
			if counts[key]++; key != active {
				namespace, name, _ := strings.Cut(strings.TrimPrefix(string(kv.Key), prefix), "/")
				behind = append(behind, types.NamespacedName{Namespace: namespace, Name: name})
			}
			from = string(kv.Key) + "\x00"
		}
		more = page.More
	}
	return counts, behind, nil
}

// rewrite patches each Secret with nothing. The API server stores it anew if it is under another key than the first.
func (c cluster) rewrite(ctx context.Context, secrets []types.NamespacedName) error {
	var mu sync.Mutex // guards failures
	var failures []error
	group, working := errgroup.WithContext(ctx)
	group.SetLimit(writers)
	for _, secret := range secrets {
		if working.Err() != nil {
			break
		}
		group.Go(func() error {
			patching, cancel := context.WithTimeout(working, callTimeout)
			defer cancel()
			_, err := c.API.CoreV1().Secrets(secret.Namespace).Patch(patching, secret.Name, types.MergePatchType, []byte("{}"), metav1.PatchOptions{})
			if err == nil || apierrors.IsNotFound(err) || working.Err() != nil {
				return nil
			}
			mu.Lock()
			defer mu.Unlock()
			if failures = append(failures, fmt.Errorf("rewrite Secret %s: %w", secret, err)); len(failures) == maxFailures {
				return errors.New("the other Secrets were not tried")
			}
			return nil
		})
	}
	err := group.Wait()
	return errors.Join(append(failures, err, ctx.Err())...)
}
