package bootstrap

import (
	"cmp"
	"context"
	"crypto/hpke"
	"errors"
	"fmt"
	"log/slog"
	"time"

	"github.com/postern-project/postern/host/admin"
	"github.com/postern-project/postern/host/internal/rollout"
	"github.com/postern-project/postern/host/internal/scrub"
	"github.com/postern-project/postern/host/mirror"
	"github.com/postern-project/postern/host/nodeinfo"
	"github.com/postern-project/postern/host/token"
)

// RotateTokenPath is the admin socket's route that takes a TokenRotation and streams a Progress for each step.
const RotateTokenPath = "/v1/tokens/rotate"

const (
	tokenTopic rollout.Topic = "rotating tokens"
	awaitLimit               = time.Minute
)

// A TokenRotation asks for a new token.
type TokenRotation struct {
	// Agent picks the agent token in the place of the server token.
	Agent bool `json:"agent,omitempty"`
	// New is empty for a random one.
	New string `json:"new,omitempty"`
	// Old, unless empty, must be the token that is to be replaced.
	Old string `json:"old,omitempty"`
}

// Progress is a line for the operator.
type Progress struct {
	Message string `json:"message"`
}

// rotator runs postern token rotate, and makes this server's key when any server does.
type rotator struct {
	live     *Live
	self     string
	scrubber *scrub.Scrubber
	keys     *mirror.Map[handoverKey]
}

func newRotator(live *Live, node nodeinfo.Description, scrubber *scrub.Scrubber, log *slog.Logger) admin.Out {
	r := &rotator{live, node.Name, scrubber, mirror.New[handoverKey](live.client, "/postern/handover/", log)}
	live.Follow(tokenTopic, r)
	return admin.Out{Route: admin.Stream(RotateTokenPath, func(ctx context.Context, order TokenRotation, send func(Progress) error) error {
		return r.rotate(ctx, order, func(message string) {
			log.Info(message)
			_ = send(Progress{message}) // ctx ends if the command has gone
		})
	})}
}

// Apply keeps a key for as long as a rotation asks for one.
func (r *rotator) Apply(ctx context.Context, id *Identity) error {
	path, rotation := handoverFile(r.live.dir), id.history.Handover
	if rotation == "" {
		return removeFile(path)
	}
	var own handoverKey
	if _, err := readJSON(path, &own); err != nil {
		return err
	}
	if own.Rotation != rotation {
		key, err := handoverKEM.GenerateKey()
		if err != nil {
			return err
		}
		own.Rotation = rotation
		if own.Key, err = key.Bytes(); err != nil {
			return err
		}
		if err := writeJSON(path, own); err != nil {
			return err
		}
	}
	key, err := handoverKEM.NewPrivateKey(own.Key)
	if err != nil {
		return err
	}
	return r.keys.Put(ctx, r.self, handoverKey{rotation, key.PublicKey().Bytes()})
}

func (r *rotator) rotate(ctx context.Context, order TokenRotation, say func(string)) error {
	next, err := token.Parse(cmp.Or(order.New, token.NewPassword()))
	if err != nil {
		return fmt.Errorf("--new-token: %w", err)
	}
	if err := r.live.Current().checkRotation(order, next); err != nil {
		return err
	}
	if err := r.live.servers.Require(ctx, tokenTopic); err != nil {
		return err
	}
	if order.Agent {
		err = r.rotateAgentToken(ctx, order, next, say)
	} else {
		err = r.rotateServerToken(ctx, order, next, say)
	}
	if err != nil {
		return fmt.Errorf("the rotation is not finished; mend this and run the command again:\n%w", err)
	}
	return nil
}

// checkRotation lets a rotation to the present token pass, which is how one that was cut short is run again.
func (id *Identity) checkRotation(order TokenRotation, next token.Token) error {
	present, other := id.Secrets.Server, id.Secrets.Agent
	if order.Agent {
		present, other = other, present
	}
	if err := id.checkPin(next); err != nil {
		return errors.New("--new-token pins the CA of another cluster; give only its password")
	}
	if next.Password == other {
		return errors.New("--new-token would make the server token and the agent token the same, so that any node could join as a server")
	}
	if when, former := id.history.replaced(next.Password); former {
		return fmt.Errorf("--new-token was replaced at %s, and may be known to others; choose one that this cluster has never had", when.Format(time.RFC3339))
	}
	if order.Old == "" {
		return nil
	}
	old, err := token.Parse(order.Old)
	if err != nil {
		return fmt.Errorf("--token: %w", err)
	}
	if _, former := id.history.replaced(old.Password); old.Password != present && (!former || next.Password != present) {
		return errors.New("--token is not the present token; leave it out, since a server knows its own")
	}
	return nil
}

// change stores a change and waits for every server to have it.
func (r *rotator) change(ctx context.Context, stored func(), edit func(*Identity) error) error {
	revision, err := r.live.Update(ctx, edit)
	if err != nil {
		return err
	}
	stored()
	return r.live.servers.Await(ctx, tokenTopic, revision, awaitLimit)
}

func (r *rotator) rotateAgentToken(ctx context.Context, order TokenRotation, next token.Token, say func(string)) error {
	err := r.change(ctx, func() { say("Stored the new agent token; waiting for every server to take it") }, func(id *Identity) error {
		err := id.checkRotation(order, next)
		if err == nil && id.Secrets.Agent != next.Password {
			id.history.retire(id.Secrets.Agent, time.Now())
			id.Secrets.Agent = next.Password
		}
		return err
	})
	if err == nil {
		say("Rotated the agent token; the new one is in " + r.live.dir.AgentTokenFile())
	}
	return err
}

func (r *rotator) rotateServerToken(ctx context.Context, order TokenRotation, next token.Token, say func(string)) error {
	rotation := token.NewPassword()
	if err := r.change(ctx, func() { say("Asking every server for a key to receive the new token with") }, func(id *Identity) error {
		id.history.Handover = rotation
		return nil
	}); err != nil {
		return err
	}
	handover, err := r.encryptToServers(ctx, rotation, next.Password)
	if err != nil {
		return err
	}
	if err := r.change(ctx, func() { say("Sealed the cluster's keys under the new token; waiting for every server to take it") }, func(id *Identity) error {
		if id.history.Handover != rotation {
			return errors.New("another token rotate has begun meanwhile")
		}
		err := id.checkRotation(order, next)
		if id.history.Handover = ""; err == nil && id.Secrets.Server != next.Password {
			id.history.retire(id.Secrets.Server, time.Now())
			id.Secrets.Server, id.handover = next.Password, handover
		}
		return err
	}); err != nil {
		return err
	}
	// Until then, the old token opens the former seal in each new snapshot.
	say(r.scrubber.Announcement())
	if err := r.scrubber.All(ctx); err != nil {
		return err
	}
	say("Rotated the server token; the new one is in " + r.live.dir.TokenFile())
	return nil
}

func (r *rotator) encryptToServers(ctx context.Context, rotation, password string) (handover [][]byte, _ error) {
	keys, _, err := r.keys.FetchAll(ctx)
	if err != nil {
		return nil, err
	}
	for server, entry := range keys {
		if entry.Value.Rotation != rotation {
			continue
		}
		key, err := handoverKEM.NewPublicKey(entry.Value.Key)
		if err != nil {
			return nil, fmt.Errorf("the key of server %s: %w", server, err)
		}
		ciphertext, err := hpke.Seal(key, hpke.HKDFSHA256(), hpke.AES256GCM(), []byte(handoverInfo), []byte(password))
		if err != nil {
			return nil, fmt.Errorf("the key of server %s: %w", server, err)
		}
		handover = append(handover, ciphertext)
	}
	return handover, nil
}
