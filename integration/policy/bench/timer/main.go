// Command timer times the policy chain for the benchmark above it, which builds it from
// today's code and from the release's. So it may use only what the release exports.
//
// Its arguments are a directory for compiled code, and the files of example modules.
// For each line of its input it prints a [cases.Timing]. The line says over how many
// destinations the requests are spread.
package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log"
	"log/slog"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/host/policy"
	"github.com/postern-project/postern/host/policy/cases"
)

// span is short, so that the builds take turns often and meet the same machine.
const span = 50 * time.Millisecond

// Each example looks at the request and passes it, so the whole chain runs.
var settings = map[string]string{
	"allow-list":     `{"rules":[{"namespaces":["kube-system"]},{"labels":{"app.kubernetes.io/name":"webhook"},"namespaces":["default"],"ports":[8443]}]}`,
	"metadata-guard": `{}`,
}

func main() {
	if err := run(os.Args[1], os.Args[2:]); err != nil {
		log.Fatal(err)
	}
}

func run(cache string, modules []string) error {
	dir, err := os.MkdirTemp("", "policy-timer-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	cfg := config.Config{Egress: config.Egress{EgressSelectorMode: config.ModePod, PluginsDir: dir, Policies: map[string]config.Policy{}}}
	for _, file := range modules {
		name, options := strings.TrimSuffix(filepath.Base(file), ".wasm"), config.DefaultPolicy()
		options.Settings = []byte(settings[name])
		cfg.Policies[name] = options
		err = errors.Join(err, os.Symlink(file, filepath.Join(dir, name+".wasm")))
	}
	if err != nil {
		return err
	}
	chain := policy.New(config.NewLive(&cfg), cache, slog.New(slog.DiscardHandler))
	defer chain.Close()
	chain.Reload()

	request, asked := cases.Typical(), 0
	for {
		var destinations int
		if _, err := fmt.Scanln(&destinations); errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		timing, err := cases.Measure(span, func() error {
			asked++
			n := asked % destinations
			request.IP, request.Time = netip.AddrFrom4([4]byte{10, byte(n >> 16), byte(n >> 8), byte(n)}), request.Time.Add(time.Millisecond)
			if verdict := chain.Decide(request); verdict.Module != "builtin/pod" || verdict.Node != request.Node.Name {
				return fmt.Errorf("%s answered %s", verdict.Module, verdict.Decision)
			}
			return nil
		})
		if err = errors.Join(err, json.NewEncoder(os.Stdout).Encode(timing)); err != nil {
			return err
		}
	}
}
