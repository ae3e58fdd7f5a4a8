package encryption

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/postern-project/postern/host/bootstrap"
	"github.com/postern-project/postern/host/internal/keyring"
	"github.com/postern-project/postern/host/internal/retry"
)

// An Action is a change that postern secrets-encrypt asks for.
type Action string

// The actions, named as their commands are.
const (
	Enable     Action = "enable"
	Disable    Action = "disable"
	RotateKeys Action = "rotate-keys"
)

const (
	// loadLimit leaves the API servers two of their looks at the file, and time to restart.
	loadLimit = 3 * time.Minute
	// maxRounds bounds the wait for writes that keep arriving under another key, which no server that was awaited makes.
	maxRounds = 5
)

var errOvertaken = errors.New("another postern secrets-encrypt has begun a different change")

// run makes a change, or finishes one that was cut short. Several may run at once.
func (c cluster) run(ctx context.Context, action Action, say func(string)) error {
	if err := c.Servers.Require(ctx, topic); err != nil {
		return err
	}
	members, _ := c.Store.Members(ctx) // an external etcd does not tell how many servers there are
	var was, ring keyring.Ring
	revision, err := c.Identity.Update(ctx, func(id *bootstrap.Identity) (err error) {
		was = id.Encryption
		if ring, err = begin(was, action, keyring.NewKey(c.Config.SecretsEncryptionProvider, time.Now())); len(members) == 1 {
			ring = ring.Activate() // no other server must learn the key first
		}
		id.Encryption = ring
		return err
	})
	if err != nil {
		return err
	}
	if ring.Unfinished() {
		if was.Change == ring.Change {
			say("Going on with a change of the key for Secrets that was begun earlier")
		}
		if ring, err = c.finish(ctx, ring, revision, say); err != nil {
			return fmt.Errorf("the change is not finished, and every Secret can still be read; mend this and run the command again:\n%w", err)
		}
	}
	if ring.Active == "" {
		say("Secrets are stored in the clear")
	} else {
		say("Every Secret is encrypted under " + ring.Active)
	}
	return nil
}

func begin(ring keyring.Ring, action Action, key keyring.Key) (keyring.Ring, error) {
	switch action {
	case Enable:
		return ring.Enable(key), nil
	case Disable:
		return ring.Disable(), nil
	case RotateKeys:
		return ring.Rotate(key)
	}
	return ring, fmt.Errorf("this server does not know the action %q", action)
}

func (c cluster) finish(ctx context.Context, ring keyring.Ring, revision int64, say func(string)) (_ keyring.Ring, err error) {
	advance := func(step func(keyring.Ring) keyring.Ring) (int64, error) {
		return c.Identity.Update(ctx, func(id *bootstrap.Identity) error {
			if id.Encryption.Change != ring.Change {
				return errOvertaken
			}
			ring = step(id.Encryption)
			id.Encryption = ring
			return nil
		})
	}
	if ring.Stage == keyring.Prepare {
		say("Waiting for every API server to read with the new key, which takes up to a minute")
		if err := c.Servers.Await(ctx, topic, revision, loadLimit); err != nil {
			return ring, err
		}
		if revision, err = advance(keyring.Ring.Activate); err != nil {
			return ring, err
		}
	}
	say("Waiting for every API server to write Secrets in the new way, which takes up to a minute")
	if err := c.Servers.Await(ctx, topic, revision, loadLimit); err != nil {
		return ring, err
	}
	if err := c.rewriteAndScrub(ctx, ring, say); err != nil {
		return ring, err
	}
	if revision, err = advance(keyring.Ring.Finish); err != nil {
		return ring, err
	}
	say("Dropped the keys that no Secret is stored under")
	return ring, c.Servers.Await(ctx, topic, revision, loadLimit)
}

// rewriteAndScrub looks again after the scrub, for a write that an API server had encrypted before it changed its key.
func (c cluster) rewriteAndScrub(ctx context.Context, ring keyring.Ring, say func(string)) error {
	for round := range maxRounds {
		_, behind, err := c.survey(ctx, ring.Active)
		if err != nil || round > 0 && len(behind) == 0 {
			return err
		}
		if c.Identity.Current().Encryption.Change != ring.Change {
			return errOvertaken
		}
		say(fmt.Sprintf("Rewriting %d Secrets", len(behind)))
		if err := c.rewrite(ctx, behind); err != nil {
			return err
		}
		say(c.Scrubber.Announcement())
		if err := c.Scrubber.All(ctx); err != nil {
			return err
		}
	}
	return errors.New("some Secrets keep being stored under another key; stop any API server on this etcd that is not one of this cluster's servers")
}

// enableAsConfigured encrypts a cluster that began in the clear. It leaves one alone whose operator has since run a command.
func (c cluster) enableAsConfigured(ctx context.Context) {
	policy := retry.Policy{Pause: 5 * time.Second, MaxPause: time.Minute, Log: c.Log, Warning: "Cannot turn secrets-encryption on yet", Quiet: time.Minute}
	_ = retry.Do(ctx, policy, func() error { // it ends only with ctx
		switch ring := c.Identity.Current().Encryption; {
		case ring.Stage == "", ring.Unfinished() && ring.Change == 1 && len(ring.Keys) == 1 && !disabling(ring):
			return c.run(ctx, Enable, func(message string) { c.Log.Info(message) })
		case disabling(ring):
			c.Log.Warn("The key secrets-encryption is ignored, since postern secrets-encrypt disable was run; remove it, or run postern secrets-encrypt enable")
		}
		return nil
	})
}

func disabling(ring keyring.Ring) bool { return ring.Active == "" && ring.Stage != keyring.Prepare }
