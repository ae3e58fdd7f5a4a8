package bootstrap

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/postern-project/postern/host/atomicfile"
	"github.com/postern-project/postern/host/datadir"
	"github.com/postern-project/postern/host/pki"
	"github.com/postern-project/postern/host/token"
)

// additionsFile holds what is neither a CA key nor a token. A cluster that has none has no file.
func additionsFile(dir datadir.Dir) string { return dir.Path("server", "identity.json") }

// journalFile holds a whole Identity while its other files are being replaced.
func journalFile(dir datadir.Dir) string { return dir.Path("server", "identity.next") }

// FormerTokensDir keeps each server token that a rotation replaced, since older snapshots need it.
func FormerTokensDir(dir datadir.Dir) string { return dir.Path("server", "former-tokens") }

type journal struct {
	Contents    contents `json:"contents"`
	ServerToken string   `json:"serverToken"`
}

// replaceOnDisk puts a changed Identity of the same cluster in the place of the one in dir.
func (id *Identity) replaceOnDisk(dir datadir.Dir) error {
	if present, err := Read(dir); err == nil && present.equal(id) {
		return removeFile(journalFile(dir))
	}
	if err := writeJSON(journalFile(dir), journal{id.contents(), id.Secrets.Server}); err != nil {
		return err
	}
	return finishReplacing(dir)
}

// finishReplacing applies the journal, if there is one.
func finishReplacing(dir datadir.Dir) error {
	var j journal
	if found, err := readJSON(journalFile(dir), &j); !found {
		return err
	}
	id := j.Contents.identity(j.ServerToken)
	if former, err := readToken(dir.TokenFile()); err == nil && former.Password != id.Secrets.Server {
		if when, ok := id.history.replaced(former.Password); ok {
			// The serial tells apart two rotations in one second.
			name := fmt.Sprintf("until-%s-%d", when.Format("20060102T150405Z"), id.history.Serial)
			if err := atomicfile.Write(filepath.Join(FormerTokensDir(dir), name), []byte(former.Text()+"\n"), 0o600); err != nil {
				return err
			}
		}
	}
	present, err := pki.ReadBundle(dir.TLS())
	if err := id.writeFiles(dir, err == nil && present.Equal(id.Bundle)); err != nil {
		return err
	}
	return removeFile(journalFile(dir))
}

// writeFiles writes the keys last: keys on disk then imply that their token is there too.
func (id *Identity) writeFiles(dir datadir.Dir, haveKeys bool) error {
	if err := id.writeToken(dir.TokenFile(), token.ServerUser, id.Secrets.Server); err != nil {
		return err
	}
	if err := id.writeToken(dir.AgentTokenFile(), token.AgentUser, id.Secrets.Agent); err != nil {
		return err
	}
	if err := id.writeAdditions(dir); err != nil || haveKeys {
		return err
	}
	return id.Bundle.Write(dir.TLS())
}

func (id *Identity) writeAdditions(dir datadir.Dir) error {
	want, err := json.Marshal(id.contents().additions)
	if err != nil {
		return err
	}
	if string(want) == "{}" {
		return removeFile(additionsFile(dir))
	}
	if have, err := os.ReadFile(additionsFile(dir)); err == nil && bytes.Equal(have, want) {
		return nil
	}
	return atomicfile.Write(additionsFile(dir), want, 0o600)
}

func readAdditions(dir datadir.Dir) (a additions, err error) {
	_, err = readJSON(additionsFile(dir), &a)
	return a, err
}

func readJSON[T journal | additions | handoverKey](path string, into *T) (found bool, err error) {
	text, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		return false, nil
	}
	if err != nil {
		return false, err
	}
	if err := json.Unmarshal(text, into); err != nil {
		return false, fmt.Errorf("%s is damaged: %w; delete it, and the next start takes what it held from the datastore", path, err)
	}
	return true, nil
}

func writeJSON[T journal | handoverKey](path string, value T) error {
	text, err := json.Marshal(value)
	if err != nil {
		return err
	}
	return atomicfile.Write(path, text, 0o600)
}

func removeFile(path string) error {
	err := os.Remove(path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	if err != nil {
		return err
	}
	return atomicfile.SyncDir(filepath.Dir(path))
}
