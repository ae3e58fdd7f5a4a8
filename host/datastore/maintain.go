package datastore

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"go.etcd.io/etcd/client/pkg/v3/types"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/client/v3/concurrency"
	"go.etcd.io/etcd/server/v3/storage"

	"github.com/postern-project/postern/host/background"
	"github.com/postern-project/postern/host/etcdfile"
)

const (
	maintainEvery = 5 * time.Second
	// minWaste is the least free space inside a database that is worth a pause.
	minWaste    = 100 << 20
	defragLock  = "/postern/defragmenting"
	compactWait = 2 * time.Minute
)

func (m *member) quota() int64 {
	if quota := m.config.QuotaBackendBytes; quota != 0 {
		return quota
	}
	return storage.DefaultQuotaBytes
}

// needsDefragmenting reports whether most of a database is free pages, and enough to matter.
func needsDefragmenting(size, inUse, quota int64) bool {
	return size-inUse > inUse && (size-inUse > minWaste || quota > 0 && size > quota/2)
}

// maintain clears the alarms whose cause it can remove, and gives wasted space back.
func (m *member) maintain(ctx context.Context) {
	server := m.instance.Load().Server
	alarms := server.Alarms()
	for _, alarm := range alarms {
		var err error
		switch id := types.ID(alarm.MemberID); {
		case id != 0 && server.Cluster().Member(id) == nil:
			err = m.disarm(ctx, alarm)
		case id == server.MemberID() && alarm.Alarm == pb.AlarmType_NOSPACE:
			err = m.freeSpace(ctx, alarm)
		}
		if err != nil && ctx.Err() == nil {
			m.log.Error("Cannot clear an alarm of etcd", "alarm", alarm.Alarm.String(), "error", err)
		}
	}
	members := m.lastProbe.Load()
	allHealthy := len(alarms) == 0 && members != nil && !slices.ContainsFunc(*members, func(m Member) bool { return !m.Healthy })
	if allHealthy && needsDefragmenting(server.Backend().Size(), server.Backend().SizeInUse(), m.quota()) {
		if err := m.defragmentInTurn(ctx); err != nil && ctx.Err() == nil {
			m.log.Warn("Cannot defragment etcd", "error", err)
			background.Pause(ctx, 10*time.Minute)
		}
	}
}

func (m *member) disarm(ctx context.Context, alarm *pb.AlarmMember) error {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	if _, err := m.client.AlarmDisarm(ctx, (*clientv3.AlarmMember)(alarm)); err != nil {
		return err
	}
	m.log.Info("Cleared an alarm of etcd", "alarm", alarm.Alarm.String())
	return nil
}

// freeSpace drops the history, since the API server cannot: its own compaction begins with a write.
func (m *member) freeSpace(ctx context.Context, alarm *pb.AlarmMember) error {
	server := m.instance.Load().Server
	compacting, cancel := context.WithTimeout(ctx, compactWait)
	defer cancel()
	if _, err := m.client.Compact(compacting, server.KV().Rev(), clientv3.WithCompactPhysical()); err != nil && !errors.Is(err, rpctypes.ErrCompacted) {
		return err
	}
	// Freed pages are counted only after the next commits.
	server.Backend().ForceCommit()
	server.Backend().ForceCommit()
	limit := m.quota() / 10 * 9
	if size := server.Backend().Size(); limit > 0 && size > limit && server.Backend().SizeInUse() < size/10*9 {
		if err := m.defragment(); err != nil {
			return err
		}
	}
	if size := server.Backend().Size(); limit > 0 && size > limit {
		return fmt.Errorf("the data takes %d of the %d bytes allowed, so writes are refused; raise the limit with etcd-arg quota-backend-bytes on each server", size, m.quota())
	}
	return m.disarm(ctx, alarm)
}

// defragmentInTurn lets one member pause at a time, and not as the leader.
func (m *member) defragmentInTurn(ctx context.Context) error {
	unlock, err := tryLock(ctx, m.client, defragLock)
	if errors.Is(err, concurrency.ErrLocked) {
		return nil
	}
	if err != nil {
		return err
	}
	defer unlock()
	if err := m.instance.Load().Server.TryTransferLeadershipOnShutdown(); err != nil {
		return err
	}
	return m.defragment()
}

func (m *member) defragment() error {
	if !m.database.TryLock() {
		return nil // a snapshot is being saved; the next round comes soon
	}
	defer m.database.Unlock()
	return m.rewriteDatabase()
}

// rewriteDatabase needs m.database locked.
func (m *member) rewriteDatabase() error {
	server := m.instance.Load().Server
	before, began := server.Backend().Size(), time.Now()
	if err := etcdfile.NeedSpace(m.dir.Etcd(), server.Backend().SizeInUse()*5/4); err != nil {
		return err
	}
	if err := server.Defragment(); err != nil {
		return err
	}
	m.log.Info("Defragmented etcd", "bytesBefore", before, "bytesAfter", server.Backend().Size(), "took", time.Since(began).Round(time.Millisecond))
	return nil
}
