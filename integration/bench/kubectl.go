//go:build linux

package main

import (
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"

	"github.com/postern-project/postern/integration/lab"
)

// A request is something that a user asks of an API server, and that it needs the node for.
type request struct {
	title   string
	samples int // for each of -runs
	time    func(way int) (time.Duration, error)
}

func (a *apiServers) requests(t lab.T) []request {
	var clients [ways]kubernetes.Interface
	for way, cluster := range a.clusters {
		clients[way] = cluster.Client(t)
	}
	guarded := &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: "guarded", Labels: map[string]string{"guarded": "true"}}}
	copied := filepath.Join(a.center.Dir, "copied")
	return []request{
		{"A write that calls a webhook", 200, func(way int) (time.Duration, error) {
			before, began := a.hookCalls.Load(), time.Now()
			_, err := clients[way].CoreV1().ConfigMaps(metav1.NamespaceDefault).Create(t.Context(), guarded, metav1.CreateOptions{DryRun: []string{metav1.DryRunAll}})
			if err == nil && a.hookCalls.Load() == before {
				err = errors.New("the webhook was not called")
			}
			return time.Since(began), err
		}},
		{"`kubectl exec` to first byte", 10, func(way int) (time.Duration, error) {
			first, _, err := a.kubectl(t, way, len("x\n"), "exec", "work", "--", "echo", "x")
			return first, err
		}},
		{fmt.Sprintf("`kubectl logs` of %d lines", logLines), 2, func(way int) (time.Duration, error) {
			_, all, err := a.kubectl(t, way, logLines*len(logLine+"\n"), "logs", "work")
			return all, err
		}},
		{fmt.Sprintf("`kubectl cp` of %d MiB from a pod", copiedBytes>>20), 1, func(way int) (time.Duration, error) {
			_, all, err := a.kubectl(t, way, -1, "cp", "work:/tmp/big", copied)
			if err != nil {
				return 0, err
			}
			if file, err := os.Stat(copied); err != nil || file.Size() != copiedBytes {
				return 0, errors.Join(errors.New("the copy is not whole"), err)
			}
			return all, os.Remove(copied)
		}},
	}
}

// kubectl times the first byte of its output, and its end. Unless size is negative, it must print so many bytes.
func (a *apiServers) kubectl(t lab.T, way, size int, args ...string) (first, all time.Duration, _ error) {
	line := a.clusters[way].KubectlArgs(t, args...)
	cmd := exec.CommandContext(t.Context(), line[0], line[1:]...)
	var stderr strings.Builder
	cmd.Stderr = &stderr
	stdout, err := cmd.StdoutPipe()
	must(t, err)
	began := time.Now()
	must(t, a.center.StartCommand(cmd))
	head, _ := io.CopyN(io.Discard, stdout, 1)
	first = time.Since(began)
	rest, err := io.Copy(io.Discard, stdout)
	if err = errors.Join(err, cmd.Wait()); err != nil {
		return 0, 0, fmt.Errorf("kubectl %s: %w: %s", args[0], err, &stderr)
	}
	if size >= 0 && head+rest != int64(size) {
		return 0, 0, fmt.Errorf("kubectl %s printed %d bytes, not %d", args[0], head+rest, size)
	}
	return first, time.Since(began), nil
}

func compareRequests(t lab.T, o options) []table {
	if !o.only.MatchString("api") {
		return nil
	}
	if err := lab.NodeTools.Err(); err != nil {
		t.Logf("Left out the table of requests through the API server: %v", err)
		return nil
	}
	a := newAPIServers(t)
	defer a.center.PowerOff()
	defer a.edge.PowerOff()
	requests := a.requests(t)
	// That the first two work while the node takes no connection shows that they use their tunnels.
	heal := a.edge.CutOff(t, a.center)
	for way := range ways {
		if way == noTunnel {
			heal()
		}
		for _, r := range requests[:3] {
			lab.Eventually(t, wayNames[way]+": "+r.title, func() error { _, err := r.time(way); return err })
		}
	}

	result := table{name: "api", complete: true, rows: [][]string{slices.Concat([]string{"Through the API server, ms"}, wayNames[:], []string{"Target"})}}
	for _, r := range requests {
		var samples [ways][]float64
		for round := range r.samples * o.runs {
			for turn := range ways {
				way := (round + turn) % ways
				took, err := r.time(way)
				if err != nil {
					t.Fatalf("%s, %s: %v", wayNames[way], r.title, err)
				}
				samples[way] = append(samples[way], took.Seconds()*1000)
			}
		}
		row := []string{r.title}
		for way, all := range samples {
			t.Logf("%-34s %-13s quartiles %.2f ms", r.title, wayNames[way], []float64{quantile(all, 0.25), quantile(all, 0.5), quantile(all, 0.75)})
			row = append(row, fmt.Sprintf("%.1f", quantile(all, 0.5)))
		}
		ahead := quantile(samples[viaPostern], 0.5) < quantile(samples[viaKonnectivity], 0.5)
		result.rows = append(result.rows, append(row, result.judge(r.title, "below Konnectivity", ahead)))
	}
	return []table{result}
}
