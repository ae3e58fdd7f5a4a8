package datastore

import (
	"context"
	"errors"
	"expvar"
	"fmt"
	"log/slog"
	"net"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"go.etcd.io/etcd/server/v3/embed"
	"go.etcd.io/raft/v3"
	"go.etcd.io/raft/v3/raftpb"
	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"
	"google.golang.org/grpc"
)

var (
	errRemoved = errors.New("this server was removed from the etcd cluster")
	errFatal   = errors.New("etcd cannot go on")
)

// An instance is one run of etcd inside this process.
type instance struct {
	*embed.Etcd
	// alive ends, with the cause, when etcd stops or meets a fault that it cannot survive.
	alive context.Context
	// clientPorts has a *grpc.Server as the key for each port that etcd has begun to serve.
	clientPorts *sync.Map
}

// startInstance returns once etcd has opened its data, which is before it has a quorum.
func startInstance(ctx context.Context, ec embed.Config, log *slog.Logger) (*instance, error) {
	alive, end := context.WithCancelCause(context.Background())
	var removed atomic.Bool
	ec.ZapLoggerBuilder = embed.NewZapLoggerBuilder(Guard(log, end).WithOptions(
		// A member that was away when it was removed learns of it from a peer, and tells only its log.
		zap.Hooks(func(entry zapcore.Entry) error {
			if strings.Contains(entry.Message, "data-dir used by this member must be removed") {
				removed.Store(true)
			}
			return nil
		}),
		zap.WrapCore(filterLog),
	))
	ports := &sync.Map{}
	ec.ServiceRegister = func(port *grpc.Server) { ports.Store(port, nil) }
	ec.GRPCAdditionalServerOptions = []grpc.ServerOption{grpc.WaitForHandlers(true)}
	started := make(chan *embed.Etcd, 1)
	go func() {
		defer recoverTo(end)
		etcd, err := startEtcd(&ec)
		if err != nil {
			end(err)
			return
		}
		started <- etcd
		select {
		case <-etcd.Server.StopNotify():
		case err = <-etcd.Err():
		}
		switch {
		case removed.Load():
			end(errRemoved)
		case err != nil:
			end(fmt.Errorf("etcd stopped: %w", err))
		default:
			end(errors.New("etcd stopped"))
		}
	}()
	select {
	case etcd := <-started:
		return &instance{Etcd: etcd, alive: alive, clientPorts: ports}, nil
	case <-alive.Done():
		if len(started) > 0 {
			return &instance{Etcd: <-started, alive: alive, clientPorts: ports}, nil
		}
		return nil, context.Cause(alive)
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	}
}

func startEtcd(ec *embed.Config) (*embed.Etcd, error) {
	if err := ec.Validate(); err != nil {
		return nil, fmt.Errorf("etcd-arg: %w", err)
	}
	hadData := HasData(ec.Dir)
	etcd, err := embed.StartEtcd(ec)
	_, network := errors.AsType[*net.OpError](err)
	switch {
	case err == nil:
		return etcd, nil
	case errors.Is(err, syscall.EADDRINUSE):
		return nil, fmt.Errorf("start etcd: %w; stop what uses that port, or move etcd's with etcd-arg", err)
	case errors.Is(err, syscall.EADDRNOTAVAIL):
		return nil, fmt.Errorf("start etcd: %w; set node-ip to an address of this host", err)
	case hadData && !network:
		return nil, fmt.Errorf("%w: %w", errFatal, err)
	}
	return nil, fmt.Errorf("start etcd: %w", err)
}

// electSoleMember spares a sole member the election time-out, which is most of its start.
func (e *instance) electSoleMember() {
	members := e.Server.Cluster().Members()
	if len(members) == 1 && members[0].ID == e.Server.MemberID() && e.Server.Leader() == 0 && e.Server.Cfg.NewCluster && e.replayed() {
		e.Server.Backend().ForceCommit() // a new leader looks there for its term at once
		id := uint64(members[0].ID)
		// If raft ignores this, the time-out still comes.
		_ = e.Server.Process(e.alive, &raftpb.Message{Type: raftpb.MsgTimeoutNow.Enum(), From: &id, To: &id})
	}
}

// replayed reports whether raft knows that the whole log has been applied. Until then an election makes it
// read entries that etcd may have dropped already, which is fatal. The server's AppliedIndex runs ahead of
// what raft knows, and etcd shows the latter only as an expvar, for the member that it started last.
func (e *instance) replayed() bool {
	answer := make(chan raft.Status, 1)
	go func() { // a raft that has failed never answers
		status, _ := expvar.Get("raft.status").(expvar.Func).Value().(raft.Status)
		answer <- status
	}()
	select {
	case status := <-answer:
		return status.ID == uint64(e.Server.MemberID()) && status.Applied > 0 && status.Applied == status.GetCommit() && e.Server.AppliedIndex() >= status.Applied
	case <-e.alive.Done():
		return false
	}
}

// endingWith returns a context that also ends with other, and with its cause.
func endingWith(ctx, other context.Context) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancelCause(ctx)
	stop := context.AfterFunc(other, func() { cancel(context.Cause(other)) })
	return ctx, func() {
		stop()
		cancel(nil)
	}
}

// awaitReady waits until the member is part of a quorum, or until overdue, which it calls now and then, fails.
func (e *instance) awaitReady(ctx context.Context, overdue func() error) error {
	late := time.NewTicker(warnEvery)
	defer late.Stop()
	for {
		e.electSoleMember()
		select {
		case <-time.After(20 * time.Millisecond):
		case <-e.Server.ReadyNotify():
			return nil
		case <-e.alive.Done():
			return context.Cause(e.alive)
		case <-ctx.Done():
			return context.Cause(ctx)
		case <-late.C:
			if err := overdue(); err != nil {
				return err
			}
		}
	}
}

// close stops etcd, or gives up when ctx ends. Giving up loses nothing: every
// acknowledged write is in the log.
func (e *instance) close(ctx context.Context) error {
	if err := context.Cause(e.alive); errors.Is(err, errFatal) {
		return err
	}
	return await(ctx, "stop etcd", func() {
		// A request that meets a closed database panics, and gRPC lets that end the process.
		for port := range e.clientPorts.Range {
			port.(*grpc.Server).Stop()
		}
		// Close alone would wait for ever on a member that never had a quorum, and for seconds on open watches.
		e.Server.Stop()
		e.Close()
	})
}

// await runs work, which cannot be cancelled, and stops waiting for it when ctx ends.
func await(ctx context.Context, what string, work func()) error {
	done := make(chan struct{})
	go func() {
		defer close(done)
		work()
	}()
	select {
	case <-done:
		return nil
	case <-ctx.Done():
		return fmt.Errorf("%s: %w", what, context.Cause(ctx))
	}
}
