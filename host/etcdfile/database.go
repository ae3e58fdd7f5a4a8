// Package etcdfile reads etcd's files without running etcd: databases,
// snapshots and the write-ahead log. It changes none of them.
package etcdfile

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime/debug"
	"time"

	bolt "go.etcd.io/bbolt"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/etcdutl/v3/snapshot"
	"go.etcd.io/etcd/server/v3/storage/mvcc"
	"go.etcd.io/etcd/server/v3/storage/schema"
	"go.uber.org/zap"
	"google.golang.org/protobuf/proto"
)

// DatabasePath is the database in an etcd data directory.
func DatabasePath(dataDir string) string { return filepath.Join(dataDir, "member", "snap", "db") }

// WALPath is the write-ahead log in an etcd data directory.
func WALPath(dataDir string) string { return filepath.Join(dataDir, "member", "wal") }

// Head says how far a database has come.
type Head struct {
	Revision int64
	// Index is the last entry of the log that the database holds.
	Index uint64
}

// ReadHead returns the Head of a database or an uncompressed snapshot.
func ReadHead(path string) (head Head, err error) {
	err = view(path, func(tx *bolt.Tx, keys *bolt.Bucket) error {
		if last, _ := keys.Cursor().Last(); last != nil {
			head.Revision = mvcc.BytesToRev(last).Main
		}
		if index := tx.Bucket(schema.Meta.Name()).Get(schema.MetaConsistentIndexKeyName); index != nil {
			head.Index = binary.BigEndian.Uint64(index)
		}
		return nil
	})
	return head, err
}

// Get returns the newest value of key in a database or an uncompressed snapshot, or nil.
func Get(path, key string) (value []byte, err error) {
	err = view(path, func(_ *bolt.Tx, keys *bolt.Bucket) error {
		// The bucket is ordered by revision. A record starts with its key, so most are passed over unparsed.
		start, err := proto.Marshal(&mvccpb.KeyValue{Key: []byte(key)})
		if err != nil {
			return err
		}
		cursor := keys.Cursor()
		for revision, record := cursor.Last(); revision != nil; revision, record = cursor.Prev() {
			if !bytes.HasPrefix(record, start) {
				continue
			}
			var kv mvccpb.KeyValue
			if err := proto.Unmarshal(record, &kv); err != nil {
				return err
			}
			value = bytes.Clone(kv.Value) // a deletion has none
			break
		}
		return nil
	})
	return value, err
}

// Walk reads every page and record of a database or an uncompressed snapshot.
func Walk(path string) (status snapshot.Status, err error) {
	if err := CheckDatabase(path); err != nil {
		return status, err
	}
	err = view(path, func(*bolt.Tx, *bolt.Bucket) error {
		status, err = snapshot.NewV3(zap.NewNop()).Status(path)
		return err
	})
	return status, err
}

// view turns the panics and faults with which bbolt meets a damaged file into errors.
func view(path string, read func(tx *bolt.Tx, keys *bolt.Bucket) error) (err error) {
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	defer func() {
		if cause := recover(); cause != nil {
			err = fmt.Errorf("its pages cannot be read: %v", cause)
		}
	}()
	info, err := os.Stat(path)
	if err != nil {
		return err
	}
	if info.Size() == 0 {
		return errors.New("it is empty")
	}
	db, err := bolt.Open(path, 0o400, &bolt.Options{ReadOnly: true, Timeout: time.Second})
	if err != nil {
		return err
	}
	defer db.Close()
	return db.View(func(tx *bolt.Tx) error {
		if tx.Size() > info.Size() {
			return fmt.Errorf("it is cut short, at %d of %d bytes", info.Size(), tx.Size())
		}
		keys := tx.Bucket(schema.Key.Name())
		if keys == nil || tx.Bucket(schema.Meta.Name()) == nil {
			return errors.New("it is not a database of etcd")
		}
		return read(tx, keys)
	})
}
