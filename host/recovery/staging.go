package recovery

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"

	"github.com/postern-project/postern/host/atomicfile"
	"github.com/postern-project/postern/host/bootstrap"
	"github.com/postern-project/postern/host/datadir"
	"github.com/postern-project/postern/host/datastore"
)

// staging is the directory where new data is built. Until its commitRecord is on disk,
// the live data is untouched and the directory can be deleted. From then on the swap only goes forward,
// and each step of it can be repeated.
type staging struct {
	dir datadir.Dir
	log *slog.Logger
}

type commitRecord struct {
	// Stamp names the directories that keep the former data and keys.
	Stamp int64 `json:"stamp"`
}

func (s staging) root() string          { return filepath.Join(s.dir.DB(), "reset") }
func (s staging) etcd() string          { return filepath.Join(s.root(), "etcd") }
func (s staging) scratch() string       { return filepath.Join(s.root(), "scratch") }
func (s staging) commitFile() string    { return filepath.Join(s.root(), "decision.json") }
func (s staging) identity() datadir.Dir { return datadir.Dir(filepath.Join(s.root(), "identity")) }

func exists(path string) (bool, error) {
	_, err := os.Lstat(path)
	if errors.Is(err, fs.ErrNotExist) {
		return false, nil
	}
	return err == nil, err
}

func (s staging) discard() error {
	if present, err := exists(s.root()); !present {
		return err
	}
	// The record must not outlive any part of what it refers to.
	if err := errors.Join(os.RemoveAll(s.commitFile()), atomicfile.SyncDir(s.root())); err != nil {
		return err
	}
	return os.RemoveAll(s.root())
}

// resume finishes or forgets a reset that was cut short.
func (s staging) resume() error {
	if present, err := exists(s.root()); !present {
		return err
	}
	text, err := os.ReadFile(s.commitFile())
	if errors.Is(err, fs.ErrNotExist) {
		s.log.Warn("Removing what an interrupted cluster reset left behind", "directory", s.root())
		return s.discard()
	}
	var d commitRecord
	if err == nil {
		err = json.Unmarshal(text, &d)
	}
	if err != nil {
		return s.unfinished(err)
	}
	s.log.Warn("Finishing an interrupted cluster reset")
	return s.swap(d)
}

func (s staging) commit() error {
	_, stamp := datastore.OldDir(s.dir)
	d := commitRecord{Stamp: stamp}
	text, _ := json.Marshal(d) // one number always encodes
	err := s.sync()
	if err == nil {
		err = atomicfile.Write(s.commitFile(), text, 0o600)
	}
	if err != nil {
		return errors.Join(fmt.Errorf("%w; the server's data is unchanged", err), s.discard())
	}
	s.log.Info("Putting the new data in place")
	return s.swap(d)
}

// sync makes the directory, and its parents, outlast a power cut.
func (s staging) sync() error {
	err := filepath.WalkDir(s.root(), func(path string, _ fs.DirEntry, err error) error {
		if err != nil {
			return err
		}
		return atomicfile.SyncDir(path) // which serves for files as well
	})
	return errors.Join(err, atomicfile.SyncDir(s.dir.DB()), atomicfile.SyncDir(s.dir.Server()), atomicfile.SyncDir(string(s.dir)))
}

func (s staging) swap(d commitRecord) error {
	old := datastore.OldDirAt(s.dir, d.Stamp)
	staged, stagedErr := exists(s.etcd())
	live, liveErr := exists(s.dir.Etcd())
	if err := errors.Join(stagedErr, liveErr); err != nil {
		return s.unfinished(err)
	}
	if staged && live {
		if err := os.Rename(s.dir.Etcd(), old); err != nil {
			// Nothing has moved yet, so this is the last point from which there is a way back.
			return errors.Join(fmt.Errorf("%w; if that is a mount point, mount the disk at %s instead; the server's data is unchanged", err, s.dir.DB()), s.discard())
		}
		s.log.Info("Kept the former data", "directory", old)
	}
	if staged {
		if err := os.Rename(s.etcd(), s.dir.Etcd()); err != nil {
			return s.unfinished(err)
		}
		s.log.Info("The new data is in place")
	}
	if err := errors.Join(atomicfile.SyncDir(s.dir.DB()), s.installIdentity(d)); err != nil {
		return s.unfinished(err)
	}
	s.log.Info("The CA keys and tokens are in place")
	err := errors.Join(datastore.MarkUsed(s.dir), atomicfile.Write(doneMarker(s.dir), nil, 0o600))
	if err == nil {
		err = s.discard()
	}
	if err != nil {
		return s.unfinished(err)
	}
	s.log.Info("Managed etcd cluster membership has been reset. Start this server without --cluster-reset. " +
		"On each other server: stop it, delete or move away server/db in its data directory (its snapshots are there too), and start it with server set to this one")
	return nil
}

func (s staging) installIdentity(d commitRecord) error {
	identity, err := bootstrap.Read(s.identity())
	if err != nil {
		return err
	}
	return identity.Write(s.dir, d.Stamp)
}

func (s staging) unfinished(cause error) error {
	return fmt.Errorf("the cluster reset in %s is not finished: %w; remove the cause and start the server again, which finishes it", s.root(), cause)
}
