package rotateca

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/postern-project/postern/host/background"
	"github.com/postern-project/postern/host/bootstrap"
	"github.com/postern-project/postern/host/certificates"
	"github.com/postern-project/postern/host/internal/retry"
	"github.com/postern-project/postern/host/internal/rotation"
	"github.com/postern-project/postern/host/pki"
)

// serverLimit bounds each wait for the servers.
const serverLimit = 5 * time.Minute

var errTakenOver = errors.New("another postern certificate rotate-ca has taken over")

// A command is one run of postern certificate rotate-ca. All that it has achieved is in etcd, so the next run can go on from there.
type command struct {
	*Server
	certificates.CAOrder
	id    string
	print func(string) error
	state rotation.State // as last written
}

// Rotate finishes the rotation that is under way, or else runs a new one.
func (s *Server) Rotate(ctx context.Context, order certificates.CAOrder, print func(string) error) error {
	if order.Timeout <= 0 || order.Grace < 0 {
		return errors.New("--timeout must be positive, and --grace must not be negative")
	}
	if err := s.p.Servers.Require(ctx, filesTopic); err != nil {
		return err
	}
	c := &command{Server: s, CAOrder: order, id: rand.Text(), print: print}
	step, err := c.begin(ctx)
	if err != nil {
		return fmt.Errorf("nothing was changed: %w", err)
	}
	for ; ; step++ {
		if err := c.take(ctx, step); err != nil {
			return fmt.Errorf("%w\nthe rotation is unfinished; run the command again to go on", err)
		}
		if step.Stage() == pki.Settled {
			return nil
		}
	}
}

// say needs no answer: a client that has gone ends the context too.
func (c *command) say(format string, args ...any) { _ = c.print(fmt.Sprintf(format, args...)) }

// note logs a write to etcd, from which the next run would go on.
func (c *command) note(reached string, step pki.Step, args ...any) {
	c.p.Log.With("stage", stageOf(step)).Info("Rotating the CAs: "+reached, args...)
}

// begin returns the first step that may be incomplete.
func (c *command) begin(ctx context.Context) (step pki.Step, err error) {
	state, err := c.record.Fetch(ctx)
	if err != nil {
		return 0, err
	}
	// This only checks. The keys are made again and stored once the record is this command's.
	_, err = c.p.Identity.Update(ctx, func(id *bootstrap.Identity) error {
		if step = id.Bundle.Step(); step != state.Value.Done {
			c.say("Going on with the rotation that is unfinished.")
			return checkResumed(id.Bundle, c.Given)
		}
		step++
		if c.p.Authorities.Server.Current().Cert.MaxPathLenZero && !c.Force {
			return errors.New("the server CA may sign no other CA, so running pods and offline nodes could not verify the new one; to rotate all the same, and then restart every pod, add --force")
		}
		_, err := id.Bundle.Begin(c.Given)
		return err
	})
	if err != nil {
		return 0, err
	}
	c.state = state.Value
	c.state.Run, c.state.Server = c.id, ""
	return step, c.record.Swap(ctx, state.Revision, c.state)
}

func checkResumed(present, given pki.Bundle) error {
	for name, content := range given {
		if strings.HasSuffix(name, ".crt") && !bytes.Contains(present[name], bytes.TrimSpace(content)) {
			return fmt.Errorf("the unfinished rotation has another %s; finish it without --path, and then begin a new one", name)
		}
	}
	return nil
}

func (c *command) take(ctx context.Context, step pki.Step) error {
	c.say("%s", map[pki.Stage]string{
		pki.Trusting:  "Step 1 of 3: trust the new CAs beside the old.",
		pki.Reissuing: "Step 2 of 3: reissue every certificate and service-account token.",
		pki.Settled:   "Step 3 of 3: drop the old CAs.",
	}[step.Stage()])
	// An empty turn shows that every server is ready, and that none is still restarting for an earlier run.
	if err := c.turn(ctx, step, ""); err != nil {
		return err
	}
	if err := c.store(ctx, step); err != nil {
		return err
	}
	members, err := c.p.Servers.Members(ctx)
	if err != nil {
		return err
	}
	for _, member := range members {
		c.say("  Restarting the programs of server %s.", member.Name)
		if err := c.turn(ctx, step, member.Name); err != nil {
			return err
		}
	}
	if err := c.updateObjects(ctx, step); err != nil {
		return err
	}
	if _, err := c.write(ctx, func(s *rotation.State) { s.Server, s.Nodes = "", step }); err != nil {
		return err
	}
	c.note("the nodes are told", step)
	if err := c.awaitNodes(ctx, step); err != nil {
		return err
	}
	switch step.Stage() {
	case pki.Reissuing:
		c.say("  Waiting %s, so that pods read their new tokens.", c.Grace)
		background.Pause(ctx, c.Grace)
		return ctx.Err()
	case pki.Settled:
		_, err = c.write(ctx, func(s *rotation.State) { s.Done = step })
	case pki.Trusting:
	}
	return err
}

// store brings the identity to step, and waits until every server has it.
func (c *command) store(ctx context.Context, step pki.Step) error {
	var revision int64
	err := persist(ctx, func(ctx context.Context) (err error) {
		revision, err = c.p.Identity.Update(ctx, func(id *bootstrap.Identity) (err error) {
			switch at := id.Bundle.Step(); {
			case at > step:
				return errTakenOver
			case at < step && step.Stage() == pki.Trusting:
				id.Bundle, err = id.Bundle.Begin(c.Given)
			case at < step:
				id.Bundle, err = id.Bundle.Advance()
			}
			return err
		})
		return err
	})
	if err != nil {
		return err
	}
	c.note("the keys are stored", step)
	return c.p.Servers.Await(ctx, filesTopic, revision, serverLimit)
}

// turn lets the server restart, and waits until all are ready.
func (c *command) turn(ctx context.Context, step pki.Step, server string) error {
	revision, err := c.write(ctx, func(s *rotation.State) { s.Server = server })
	if err != nil {
		return err
	}
	if server != "" {
		c.note("a server may restart", step, "server", server)
	}
	return c.p.Servers.Await(ctx, restartTopic, revision, serverLimit)
}

// write changes the record, unless another command has taken it, and returns its revision.
func (c *command) write(ctx context.Context, change func(*rotation.State)) (revision int64, err error) {
	change(&c.state)
	err = persist(ctx, func(ctx context.Context) error {
		for {
			stored, err := c.record.Fetch(ctx)
			switch revision = stored.Revision; {
			case err != nil || stored.Value == c.state:
				return err
			case stored.Value.Run != c.id:
				return errTakenOver
			}
			if err := c.record.Swap(ctx, revision, c.state); err != nil {
				return err
			}
		}
	})
	return revision, err
}

// persist repeats attempt, since etcd may be electing or an API server starting, and returns its last error.
func persist(ctx context.Context, attempt func(context.Context) error) (last error) {
	waiting, cancel := context.WithTimeout(ctx, serverLimit)
	defer cancel()
	_ = retry.Do(waiting, retry.Policy{Pause: 200 * time.Millisecond, Final: func(err error) bool { return errors.Is(err, errTakenOver) }}, func() error {
		last = attempt(waiting)
		return last
	})
	return last
}

// awaitNodes fails if the next step would cut off a node, unless that is forced.
func (c *command) awaitNodes(ctx context.Context, step pki.Step) error {
	c.say("  Waiting for the nodes.")
	awaited := func(n rotation.Node) bool { return n.Step < step && (!c.Force || n.Connected && n.Follows) }
	named := time.Now()
	waiting, cancel := context.WithTimeout(ctx, c.Timeout)
	defer cancel()
	_ = retry.Do(waiting, retry.Policy{Pause: 200 * time.Millisecond}, func() error {
		nodes := c.p.Nodes.List()
		if !slices.ContainsFunc(nodes, awaited) {
			return nil
		}
		if time.Since(named) > nameEvery {
			named = time.Now()
			c.say("  Still waiting for %s.", describe(lagging(nodes, step)))
		}
		return errors.New("some lag")
	})
	switch lag := lagging(c.p.Nodes.List(), step); {
	case ctx.Err() != nil:
		return ctx.Err()
	case len(lag) == 0:
	case c.Force || step.Stage() == pki.Settled:
		c.say("  Going on without %s.", describe(lag))
	default:
		return fmt.Errorf("the new CAs have not reached %s\nwait for them, delete those that are gone, or add --force: a node that was only offline catches up by itself", describe(lag))
	}
	return nil
}
