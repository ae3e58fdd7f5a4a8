//go:build linux

package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"

	"github.com/postern-project/postern/host/policy/cases"
	"github.com/postern-project/postern/integration/lab"
)

const (
	// turns is how often each build is timed for one figure.
	turns = 21
	// known destinations are asked for in turn. Of unknown ones, none comes twice.
	known, unknown = 1000, 1 << 24
	maxRatio       = 0.5
)

// buildTimer runs in a source tree, and leaves the timer and the chain's examples in $1.
const buildTimer = `mkdir -p "$1"
go build -o "$1/timer" ./integration/policy/bench/timer
for name in allow-list metadata-guard; do
	GOOS=wasip1 GOARCH=wasm go build -buildmode=c-shared -ldflags='-s -w' -o "$1/$name.wasm" ./plugins/$name
done`

// compareWithRelease times the same decisions in today's code and in the release's.
func compareWithRelease(scratch string) (result table, err error) {
	source, release, today := filepath.Join(scratch, "source"), filepath.Join(scratch, "release"), filepath.Join(scratch, "today")
	const timerDir = "integration/policy/bench/timer"
	if err := errors.Join(
		os.Mkdir(source, 0o755), lab.ReleaseSource(source),
		os.RemoveAll(filepath.Join(source, timerDir)), os.CopyFS(filepath.Join(source, timerDir), os.DirFS(filepath.Join(lab.Checkout(), timerDir))),
		build(source, release), build(lab.Checkout(), today),
	); err != nil {
		return result, err
	}
	var timers []*timer
	defer func() {
		for _, t := range timers {
			err = errors.Join(err, t.stop())
		}
	}()
	for i, dirs := range [][2]string{{release}, {today}, {release, release}, {today, today}, {today, release}} {
		t, err := startTimer(dirs[0], dirs[1], filepath.Join(scratch, fmt.Sprint("cache-", i)))
		if err != nil {
			return result, err
		}
		timers = append(timers, t)
	}
	// No timer may still be compiling while another is timed.
	for _, t := range timers {
		if _, err := t.mean(known); err != nil {
			return result, err
		}
	}

	result = table{name: "policy-release", rows: [][]string{{"Mean, µs", "Last release", "Now", "Ratio", "Target"}}}
	for _, f := range []struct {
		title        string
		before, now  *timer
		destinations int
		hasTarget    bool
	}{
		{"A built-in decision", timers[0], timers[1], known, true},
		{"A chain of three", timers[2], timers[3], known, true},
		{"A built-in decision, for a new destination", timers[0], timers[1], unknown, false},
		{"A chain of three, with the examples as the release compiled them", timers[2], timers[4], known, false},
	} {
		var before, now, ratios []float64
		for range turns {
			b, beforeErr := f.before.mean(f.destinations)
			n, nowErr := f.now.mean(f.destinations)
			if err := errors.Join(beforeErr, nowErr); err != nil {
				return result, err
			}
			before, now, ratios = append(before, b), append(now, n), append(ratios, n/b)
		}
		goal := ""
		if f.hasTarget {
			goal = result.judge(fmt.Sprint("at most ", maxRatio), median(ratios) <= maxRatio)
		}
		result.rows = append(result.rows, []string{f.title, fmt.Sprintf("%.1f", median(before)), fmt.Sprintf("%.1f", median(now)), fmt.Sprintf("%.2f", median(ratios)), goal})
	}
	return result, nil
}

func build(source, out string) error {
	cmd := exec.Command("sh", "-ec", buildTimer, "sh", out)
	cmd.Dir, cmd.Stderr = source, os.Stderr
	return cmd.Run()
}

// timer is a running copy of the program in the folder of that name.
type timer struct {
	cmd     *exec.Cmd
	orders  io.WriteCloser
	timings *json.Decoder
}

// startTimer takes two directories that [build] filled. The second is empty for a chain without examples.
func startTimer(program, examples, cache string) (*timer, error) {
	cmd := exec.Command(filepath.Join(program, "timer"), cache)
	if examples != "" {
		cmd.Args = append(cmd.Args, filepath.Join(examples, "allow-list.wasm"), filepath.Join(examples, "metadata-guard.wasm"))
	}
	cmd.Stderr = os.Stderr
	in, inErr := cmd.StdinPipe()
	out, outErr := cmd.StdoutPipe()
	if err := errors.Join(inErr, outErr); err != nil {
		return nil, err
	}
	return &timer{cmd, in, json.NewDecoder(out)}, cmd.Start()
}

func (t *timer) mean(destinations int) (microseconds float64, err error) {
	var timing cases.Timing
	if _, err = fmt.Fprintln(t.orders, destinations); err == nil {
		err = t.timings.Decode(&timing)
	}
	return timing.Mean, err
}

func (t *timer) stop() error { return errors.Join(t.orders.Close(), t.cmd.Wait()) }
