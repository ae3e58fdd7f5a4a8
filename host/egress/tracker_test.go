package egress

import (
	"context"
	"encoding/json"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/postern-project/postern/sdk"
)

func TestTrackerFollowsAConnectionFromOpenToClosed(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		conn, _ := w.Dial(t.Context(), "test", "10.42.1.5:80")
		_, _ = conn.Write(make([]byte, 100))
		var seen []string
		ctx, stop := context.WithCancel(t.Context())
		go func() {
			_ = w.tracker.Watch(ctx, func(r Record) error {
				seen = append(seen, fmt.Sprintf("%d %s %d", r.ID, r.State, r.BytesUp))
				return nil
			})
		}()
		synctest.Wait()
		equal(t, "open", w.metric("postern_egress_open_connections", "tunnel"), 1)
		equal(t, "bytes while open", w.metric("postern_egress_bytes_total", "tunnel", "up"), 100)
		w.miss("nonsense", ReasonBadTarget)
		_, _ = conn.Close(), conn.Close()
		synctest.Wait()
		stop()
		equal(t, "events", fmt.Sprintf("%q", seen), `["1 open 100" "2 failed 0" "1 closed 100"]`)
		equal(t, "listed", len(w.tracker.Connections().Open), 0)
		equal(t, "bytes once closed", w.metric("postern_egress_bytes_total", "tunnel", "up"), 100)
		equal(t, "made", w.metric("postern_egress_connections_total", "tunnel", "ok"), 1)
		equal(t, "failed", w.metric("postern_egress_connections_total", "none", "bad-target"), 1)
	})
}

func TestRepeatedFailureTakesOneRowAndLittleLog(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		var logged lockedBuffer
		w.log, w.policy = slog.New(slog.NewTextHandler(&logged, nil)), always(sdk.Deny(""))
		for i := range keptFailures + 10 {
			w.miss(fmt.Sprint("10.42.1.5:", i+2), ReasonPolicyDenied)
		}
		for range 500 {
			w.miss("10.42.1.5:1", ReasonPolicyDenied)
		}
		failures := w.tracker.Connections().Failures
		equal(t, "rows", len(failures), keptFailures)
		equal(t, "oldest", failures[0].Target, "10.42.1.5:13")
		equal(t, "repeats", failures[keptFailures-1].Repeats, 499)
		equal(t, "log lines", strings.Count(logged.String(), "\n"), 50)
	})
}

func TestStuckWatchDelaysNoConnectionAndIsToldOfTheGap(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		w.log = slog.New(slog.DiscardHandler)
		ended := make(chan error)
		go func() {
			ended <- w.tracker.Watch(t.Context(), func(Record) error { time.Sleep(time.Second); return nil })
		}()
		synctest.Wait()
		for range watchBacklog {
			_, took := w.reach("10.42.1.5:80")
			equal(t, "time", took, 0)
		}
		if err := <-ended; err == nil || !strings.Contains(err.Error(), "access-log") {
			t.Errorf("the watch ended with %v", err)
		}
	})
}

func readAccessLog(t *testing.T, path string) (records []Record) {
	t.Helper()
	text, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	for line := range strings.Lines(string(text)) {
		records = append(records, Record{})
		if err := json.Unmarshal([]byte(line), &records[len(records)-1]); err != nil {
			t.Fatalf("%q: %v", line, err)
		}
	}
	return records
}

func TestAccessLogHasOneLineAConnectionAndFollowsRotation(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		path := filepath.Join(t.TempDir(), "new", "access.log")
		access, err := OpenAccessLog(w.log, path)
		if err != nil {
			t.Fatal(err)
		}
		w.tracker.access = access
		ctx, stop := context.WithCancel(t.Context())
		go access.Run(ctx)
		route, _ := w.reach("10.42.1.5:80")
		synctest.Wait()
		if err := os.Rename(path, path+".1"); err != nil {
			t.Fatal(err)
		}
		access.Reopen()
		w.miss("two\nlines:1", ReasonBadTarget)
		stop()
		synctest.Wait()
		before, after := readAccessLog(t, path+".1"), readAccessLog(t, path)
		if len(before) != 1 || len(after) != 1 {
			t.Fatalf("got %v and then %v, want one line each", before, after)
		}
		equal(t, "route", before[0].Route, route)
		equal(t, "statuses", [2]int{before[0].Status, after[0].Status}, [2]int{200, 400})
	})
}

func TestBrokenAccessLogCostsLinesButNoConnection(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		if _, err := OpenAccessLog(w.log, t.TempDir()); err == nil || !strings.Contains(err.Error(), "set access-log") {
			t.Errorf("a directory as the log: got %v", err)
		}
		access, err := OpenAccessLog(w.log, filepath.Join(t.TempDir(), "access.log"))
		if err != nil {
			t.Fatal(err)
		}
		access.close()
		w.tracker.access, access.records = access, make(chan Record, 2)
		for range 5 {
			w.reach("10.42.1.5:80")
		}
		equal(t, "dropped while nothing writes", access.Dropped(), 3)
		ctx, stop := context.WithCancel(t.Context())
		stop()
		access.Run(ctx)
		equal(t, "dropped in all", w.metric("postern_egress_access_log_dropped_total"), 5)
		equal(t, "complaints", strings.Count(w.logged.String(), "Cannot write the access log"), 1)
	})
}
