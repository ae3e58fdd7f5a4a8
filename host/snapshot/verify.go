package snapshot

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/postern-project/postern/host/bootstrap"
	"github.com/postern-project/postern/host/datadir"
	"github.com/postern-project/postern/host/etcdfile"
	"github.com/postern-project/postern/host/token"
)

// Contents describes a snapshot that passed every check.
type Contents struct {
	Name     string `json:"name"`
	Revision int64  `json:"revision"`
	Keys     int    `json:"keys"`
	Size     int64  `json:"size"` // uncompressed
	// TokenChecked is false if there was no token to try.
	TokenChecked bool `json:"tokenChecked"`
}

// Verify checks what a restore would: the checksum, and that secret decrypts the
// CA keys. It also walks every page. An empty secret is not tried.
func (a *Archive) Verify(ctx context.Context, name string, secret token.Token, report etcdfile.Reporter) (Contents, error) {
	scratch, err := a.scratch()
	if err != nil {
		return Contents{}, err
	}
	defer os.RemoveAll(scratch)
	plain, err := a.Open(ctx, name, scratch, report)
	if err != nil {
		return Contents{}, err
	}
	status, err := etcdfile.Walk(plain)
	if etcdfile.IsDamage(err) {
		return Contents{}, fmt.Errorf("snapshot %s is damaged: %w", name, err)
	} else if err != nil {
		return Contents{}, fmt.Errorf("read snapshot %s: %w", name, err)
	}
	if secret.Password == "" {
		_, err = SealedIdentity(plain)
	} else {
		_, err = OpenIdentity(plain, secret)
	}
	if err != nil {
		return Contents{}, fmt.Errorf("snapshot %s is whole, but cannot be restored: %w", name, err)
	}
	return Contents{Name: name, Revision: status.Revision, Keys: status.TotalKey, Size: status.TotalSize, TokenChecked: secret.Password != ""}, nil
}

// scratch makes a temporary directory. The system's own is often memory, and second choice.
func (a *Archive) scratch() (string, error) {
	if dir, err := os.MkdirTemp(string(a.local), ".verify-"); err == nil {
		return dir, nil
	}
	return os.MkdirTemp("", "postern-verify-")
}

func (a *Archive) downloadsWhole(ctx context.Context, name string) (bool, error) {
	scratch, err := a.scratch()
	if err != nil {
		return false, err
	}
	defer os.RemoveAll(scratch)
	path, err := a.remote.download(ctx, name, directory(scratch), nil)
	if err != nil {
		return false, err
	}
	return directory(scratch).whole(ctx, filepath.Base(path))
}

// OpenIdentity decrypts the CA keys in a database or an uncompressed snapshot.
func OpenIdentity(path string, secret token.Token) (*bootstrap.Identity, error) {
	sealed, err := SealedIdentity(path)
	if err != nil {
		return nil, err
	}
	const next = "give the server token of the cluster that it came from (server/token on its servers), as it was at that time, with --token-file"
	identity, err := bootstrap.Unseal(sealed, secret)
	switch {
	case errors.Is(err, bootstrap.ErrWrongToken):
		return nil, wrongToken{fmt.Errorf("%w, so it is of another cluster or the token is wrong; %s", err, next), sealed}
	case errors.Is(err, bootstrap.ErrOtherCluster):
		return nil, fmt.Errorf("%w; to replace this cluster with that one, %s", bootstrap.ErrOtherCluster, next)
	}
	return identity, err
}

// wrongToken keeps the seal, so that other tokens can be tried on it once the file is gone.
type wrongToken struct {
	error
	sealed []byte
}

func (w wrongToken) Unwrap() error { return w.error }

// SuggestToken adds to an error of Verify or OpenIdentity which of the tokens in dir would fit, if any does.
func SuggestToken(err error, dir datadir.Dir) error {
	if wrong, ok := errors.AsType[wrongToken](err); ok {
		if file := bootstrap.FindToken(dir, wrong.sealed); file != "" {
			return fmt.Errorf("%w; the token in %s fits", err, file)
		}
	}
	return err
}

// SealedIdentity returns the encrypted CA keys in a database or an uncompressed snapshot.
func SealedIdentity(path string) ([]byte, error) {
	sealed, err := etcdfile.Get(path, bootstrap.Key)
	if err == nil && sealed == nil {
		err = errors.New("it holds no CA keys, so it is not of a Postern cluster; restore it with the program that made it, such as k3s or etcdutl, " +
			"then copy the objects to a new Postern cluster with kubectl or a backup tool such as Velero")
	}
	return sealed, err
}
