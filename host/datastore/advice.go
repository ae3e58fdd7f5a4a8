package datastore

import (
	"context"
	"errors"
	"fmt"
	"syscall"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/postern-project/postern/host/datadir"
	"github.com/postern-project/postern/host/etcdfile"
)

// A reset drops the other members and a restore drops writes. So neither is advised
// but for damage that was seen in a file, or for servers that are lost for good.
const lostQuorumAdvice = "start the other servers; only if they are lost for good, run postern server --cluster-reset on one that has the data"

// quorumAdvice says what to do about a member that does not serve.
func (m *member) quorumAdvice() string {
	for _, other := range m.instance.Load().Server.Cluster().Members() {
		if other.ID != m.instance.Load().Server.MemberID() && !other.IsLearner {
			return lostQuorumAdvice
		}
	}
	return "this is the only server, so etcd is most likely waiting for the disk or a processor"
}

// addAdvice adds what to do to the reason for which etcd ended.
func (m *member) addAdvice(ctx context.Context, err error) error {
	switch {
	case errors.Is(err, errRemoved) && m.state.Joining:
		return fmt.Errorf("this server was evicted from etcd before it had copied the data; check that the other servers can reach %s, and start it again", m.peerURL())
	case errors.Is(err, errRemoved) && !m.confirmRemoval(ctx):
		return errors.New("another server refused this server's etcd member as removed, but none confirms the removal; start it again, and check postern member ls on another server")
	case errors.Is(err, errRemoved):
		return m.disable(fmt.Errorf("%w; to rejoin, delete %s and start with server set to a running server", errRemoved, m.dir.Etcd()))
	case errors.Is(err, rpctypes.ErrCorrupt):
		return fmt.Errorf("%w: the members' data differs; run postern server --cluster-reset on a server that you trust, or restore a snapshot", err)
	case errors.Is(err, errFatal):
		return fatalAdvice(m.dir, err)
	}
	return err
}

// fatalAdvice looks at the log itself, since etcd ends in the same way for damage, a full disk and a
// race of its own. The database may still be written to; every start checks that before etcd runs.
func fatalAdvice(dir datadir.Dir, err error) error {
	switch {
	case errors.Is(err, syscall.ENOSPC), errors.Is(err, syscall.EDQUOT):
		return fmt.Errorf("%w; free some space on the disk of %s, and start again", err, dir.Etcd())
	case etcdfile.IsDamage(err) && HasData(dir.Etcd()):
		if damage := etcdfile.CheckLog(dir.Etcd()); etcdfile.IsDamage(damage) {
			return unreadable(dir, fmt.Errorf("%w (%w)", damage, err))
		}
	}
	return fmt.Errorf("%w; no damage to the data was found, so remove any cause named here and start again; "+
		"if every start fails in this way, see docs/recovery.md", err)
}

// unreadable explains why one of etcd's files could not be read.
func unreadable(dir datadir.Dir, cause error) error {
	if !etcdfile.IsDamage(cause) {
		return fmt.Errorf("cannot read etcd's data: %w; check that no other program has it open and that this user may read it, then start again", cause)
	}
	return fmt.Errorf("etcd's data is damaged: %w; if other servers run, move %s away and start with server set, to rejoin; "+
		"otherwise try --cluster-reset, or restore a snapshot with --cluster-reset --cluster-reset-restore-path", cause, dir.Etcd())
}

func emptyAdvice(dir datadir.Dir) string {
	return "to start an empty cluster, delete " + usedMarker(dir)
}
