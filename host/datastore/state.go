package datastore

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"go.etcd.io/etcd/server/v3/storage/wal"

	"github.com/postern-project/postern/host/atomicfile"
	"github.com/postern-project/postern/host/bootstrap"
	"github.com/postern-project/postern/host/datadir"
	"github.com/postern-project/postern/host/etcdfile"
)

// state is what a member must know before etcd runs. It lies in etcd's data
// directory, so that it is moved, kept and deleted with the data it describes.
type state struct {
	PeerURL string `json:"peerURL"`
	// Joining holds from before the member is added until it is known to vote.
	Joining    bool       `json:"joining,omitempty"`
	Generation Generation `json:"lineage,omitzero"`
	// Peers are the client URLs of the other members when last seen.
	Peers []string `json:"peers,omitempty"`
	// Disabled, if not empty, says why this data must not serve again.
	Disabled string `json:"retired,omitempty"`
}

const stateFile = "postern.json"

func readState(etcdDir string) (state, error) {
	var st state
	path := filepath.Join(etcdDir, stateFile)
	text, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		return st, nil
	}
	if err != nil {
		return st, err
	}
	if err := json.Unmarshal(text, &st); err != nil {
		return state{}, fmt.Errorf("read %s: %w; delete that file, and the next start writes it anew", path, err)
	}
	return st, nil
}

func (st state) write(etcdDir string) error {
	return atomicfile.Write(filepath.Join(etcdDir, stateFile), []byte(encode(st)), 0o600)
}

func encode[T state | Generation | bootstrap.Settings](record T) string {
	text, _ := json.Marshal(record) // these types always encode
	return string(text)
}

// HasData reports whether etcd has ever run in etcdDir.
func HasData(etcdDir string) bool { return wal.Exist(etcdfile.WALPath(etcdDir)) }

// usedMarker exists once this server has served a cluster. It lies outside
// server/db, to tell a server whose data is missing from a new one.
func usedMarker(dir datadir.Dir) string { return filepath.Join(dir.Server(), "initialized") }

// MarkUsed keeps this server from ever again starting an empty cluster unasked.
func MarkUsed(dir datadir.Dir) error {
	if used(dir) {
		return nil
	}
	return atomicfile.Write(usedMarker(dir), nil, 0o600)
}

// Incomplete reports whether etcdDir belongs to a server that never finished joining.
func Incomplete(etcdDir string) bool {
	st, _ := readState(etcdDir) // a damaged record must not stand in the way of a repair
	return st.Joining
}

// OldDir returns an unused name under which former data can be kept, and the time in it.
func OldDir(dir datadir.Dir) (path string, stamp int64) {
	for stamp = time.Now().Unix(); ; stamp++ {
		path = OldDirAt(dir, stamp)
		if _, err := os.Lstat(path); err != nil {
			return path, stamp
		}
	}
}

// OldDirAt is the name of the data that was set aside at stamp.
func OldDirAt(dir datadir.Dir, stamp int64) string {
	return fmt.Sprintf("%s-old-%d", dir.Etcd(), stamp)
}
