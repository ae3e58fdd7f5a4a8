package snapshot

import (
	"context"
	"errors"
	"fmt"
	"os"

	"github.com/postern-project/postern/host/bootstrap"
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
	// The system's temporary directory is often memory, and second choice.
	scratch, err := os.MkdirTemp(string(a.local), ".verify-")
	if err != nil {
		if scratch, err = os.MkdirTemp("", "postern-verify-"); err != nil {
			return Contents{}, err
		}
	}
	defer os.RemoveAll(scratch)
	plain, err := a.Open(ctx, name, scratch, report)
	if err != nil {
		return Contents{}, err
	}
	status, err := etcdfile.Walk(plain)
	if err != nil {
		return Contents{}, fmt.Errorf("snapshot %s is damaged: %w", name, err)
	}
	sealed, err := SealedIdentity(plain)
	if err == nil && secret.Password != "" {
		_, err = bootstrap.Unseal(sealed, secret)
	}
	if err != nil {
		return Contents{}, fmt.Errorf("snapshot %s is whole, but cannot be restored: %w", name, err)
	}
	return Contents{Name: name, Revision: status.Revision, Keys: status.TotalKey, Size: status.TotalSize, TokenChecked: secret.Password != ""}, nil
}

// SealedIdentity returns the encrypted CA keys in a database or an uncompressed snapshot.
func SealedIdentity(path string) ([]byte, error) {
	sealed, err := etcdfile.Get(path, bootstrap.Key)
	if err == nil && sealed == nil {
		err = errors.New("it holds no CA keys, so it is not of a Postern cluster")
	}
	return sealed, err
}
