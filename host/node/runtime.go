//go:build linux

package node

import (
	"context"
	"errors"
	"fmt"
	"net"
	"strings"
	"sync"
	"time"

	"github.com/cenkalti/backoff/v5"
	"google.golang.org/grpc"
	grpcbackoff "google.golang.org/grpc/backoff"
	"google.golang.org/grpc/credentials/insecure"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"
)

// stopGrace is how long killall gives a container between SIGTERM and SIGKILL.
const stopGrace = 10 * time.Second

// runtime is a client of a container runtime's CRI socket.
type runtime struct {
	socket string
	conn   *grpc.ClientConn
	api    cri.RuntimeServiceClient
}

// dialRuntime connects lazily, and again whenever the runtime has restarted.
func dialRuntime(socket string) (*runtime, error) {
	conn, err := grpc.NewClient("passthrough:///localhost",
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) {
			return new(net.Dialer).DialContext(ctx, "unix", socket)
		}),
		grpc.WithConnectParams(grpc.ConnectParams{
			Backoff:           grpcbackoff.Config{BaseDelay: 50 * time.Millisecond, Multiplier: 1.5, MaxDelay: time.Second},
			MinConnectTimeout: 5 * time.Second,
		}),
		grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(16<<20)),
	)
	if err != nil {
		return nil, err
	}
	return &runtime{socket: socket, conn: conn, api: cri.NewRuntimeServiceClient(conn)}, nil
}

func (r *runtime) close() { _ = r.conn.Close() }

// ready succeeds once the runtime serves the CRI.
func (r *runtime) ready(ctx context.Context) error {
	if _, err := r.api.Status(ctx, &cri.StatusRequest{}); err != nil {
		return fmt.Errorf("no container runtime answers at %s (is it running, with its CRI plugin on?): %w", r.socket, err)
	}
	return nil
}

// await gives a runtime that is starting time to load its containers.
func (r *runtime) await(ctx context.Context) error {
	const limit = 20 * time.Second
	attempts, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	_, err := backoff.Retry(ctx, func() (struct{}, error) { return struct{}{}, r.ready(attempts) },
		backoff.WithBackOff(backoff.NewConstantBackOff(50*time.Millisecond)), backoff.WithMaxElapsedTime(limit))
	return err
}

// usesSystemd reports the cgroup driver of a runtime that we did not configure.
// The kubelet asks newer runtimes itself, but containerd 1.x shows it only in its settings.
func (r *runtime) usesSystemd(ctx context.Context) (bool, error) {
	status, err := r.api.Status(ctx, &cri.StatusRequest{Verbose: true})
	if settings := status.GetInfo()["config"]; settings != "" {
		return strings.Contains(settings, `"SystemdCgroup":true`), nil
	}
	return hasSystemd(), err
}

// stopPods stops each running pod that chosen picks by its UID, and has its network torn down.
func (r *runtime) stopPods(ctx context.Context, chosen func(uid string) bool) (stopped int, err error) {
	list, err := r.api.ListPodSandbox(ctx, &cri.ListPodSandboxRequest{})
	if err != nil {
		return 0, fmt.Errorf("list pods: %w", err)
	}
	errs := make([]error, len(list.GetItems()))
	var wg sync.WaitGroup
	for i, pod := range list.GetItems() {
		if !chosen(pod.GetMetadata().GetUid()) {
			continue
		}
		if pod.GetState() == cri.PodSandboxState_SANDBOX_READY {
			stopped++
		}
		wg.Go(func() {
			if err := r.stopPod(ctx, pod.GetId()); err != nil {
				errs[i] = fmt.Errorf("stop pod %s/%s: %w", pod.GetMetadata().GetNamespace(), pod.GetMetadata().GetName(), err)
			}
		})
	}
	wg.Wait()
	return stopped, errors.Join(errs...)
}

func (r *runtime) stopPod(ctx context.Context, id string) error {
	// Stopping the sandbox kills what is left, so a failure here only costs a container its grace.
	list, _ := r.api.ListContainers(ctx, &cri.ListContainersRequest{Filter: &cri.ContainerFilter{PodSandboxId: id}})
	var wg sync.WaitGroup
	for _, container := range list.GetContainers() {
		wg.Go(func() {
			_, _ = r.api.StopContainer(ctx, &cri.StopContainerRequest{ContainerId: container.GetId(), Timeout: int64(stopGrace.Seconds())})
		})
	}
	wg.Wait()
	_, err := r.api.StopPodSandbox(ctx, &cri.StopPodSandboxRequest{PodSandboxId: id})
	return err
}
