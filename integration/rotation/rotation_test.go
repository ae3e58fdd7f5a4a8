//go:build linux

package rotation

import (
	"flag"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/postern-project/postern/integration/lab"
)

var killEveryStep = flag.Bool("kill", false, "kill a server at every step of each rotation")

// A rotation is one command that changes every server.
type rotation struct {
	name string
	args []string
	// steps are parts of the lines that the command's server logs, in their order.
	steps []string
	// killAt, unless empty, is the step at which the command's server is killed even without -kill.
	killAt string
	// onlyWithKill leaves it out of the short run.
	onlyWithKill bool
	// before looks at the cluster, and returns the check to make once the command has succeeded.
	before func(*testing.T, *cluster) (after func())
}

var rotations = []rotation{serverToken, agentToken, disableEncryption, enableEncryption, rotateKeys, rotateCA}

// A victim is the server to kill, by its distance from the one that runs the command.
type victim struct {
	name     string
	distance int
}

func TestRotations(t *testing.T) {
	t.Parallel()
	c, victims := startCluster(t), []victim{{"own", 0}}
	if *killEveryStep {
		victims = append(victims, victim{"other", 1})
	}
	for _, v := range victims {
		for i, r := range rotations {
			if r.onlyWithKill && !*killEveryStep {
				continue
			}
			if !t.Run(v.name+"/"+r.name, func(t *testing.T) {
				after := r.before(t, c)
				c.rotate(t, r, i, v)
				after()
				c.wantNothingLost(t)
			}) {
				return
			}
		}
	}
	c.restoreOnABareHost(t)
}

// rotate runs r on one server until it succeeds.
func (c *cluster) rotate(t *testing.T, r rotation, index int, v victim) {
	server := func(distance int) *lab.Server { return c.servers[(index+distance)%len(c.servers)] }
	own, killed, witness := server(0), server(v.distance), server(2)
	steps := slices.DeleteFunc(slices.Clone(r.steps), func(step string) bool { return !*killEveryStep && step != r.killAt })
	for _, step := range steps {
		command := runUntil(t, own, r.args, step)
		c.kill(t, killed)
		command.Kill(t)
		t.Logf("killed %s at %q", killed.Host.Name, step)
		witness.Host.Postern(t, r.args...).Fails(t, "server "+killed.Host.Name+" is down")
		c.revive(t, killed)
	}
	t.Log(runUntil(t, own, r.args, "").Log())
}

// runUntil runs a command until its server logs step, or with none to its end. It runs it again while that is
// refused, as it is until a server that has just come back is seen, and once more if it only finished an earlier run.
func runUntil(t *testing.T, s *lab.Server, args []string, step string) *lab.Process {
	t.Helper()
	const limit = 10 * time.Minute
	deadline, successes := time.Now().Add(limit), 0
	for {
		log := s.Log().FromNow()
		command := s.Host.Start(t, slices.Concat([]string{s.Host.Build.Path(t)}, args, []string{"--data-dir=" + s.Host.DataDir})...)
		// The lab's own waits look too seldom to catch a step before the next.
		for running := true; running && time.Now().Before(deadline); time.Sleep(10 * time.Millisecond) {
			if running = command.Running(); step != "" && len(log.Lines(step)) > 0 {
				return command
			}
		}
		if command.Running() || time.Now().After(deadline) {
			t.Fatalf("postern %v has not reached %q after %s:\n%s", args, step, limit, command.Log())
		}
		switch code := command.Wait(t); {
		case code == 0 && step == "":
			return command
		case code == 0 && successes == 0:
			successes++
		case code != 0 && strings.Contains(command.Log().String(), "nothing was changed"):
			time.Sleep(pace)
		default:
			t.Fatalf("postern %v ended with status %d before %q:\n%s", args, code, step, command.Log())
		}
	}
}
