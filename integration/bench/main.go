//go:build linux

// Command bench measures the built postern beside Konnectivity and stock
// remotedialer on clean and bad links and through the API server, with thousands of agents, and its snapshots beside etcd's.
// `make bench` runs it.
package main

import (
	"flag"
	"fmt"
	"log"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"time"

	"github.com/postern-project/postern/integration/figures"
	"github.com/postern-project/postern/integration/lab"
)

const peersModule = "integration/bench/peers"

var (
	targetProgram      = lab.GoProgram(".", "./integration/bench/target")
	remotedialerPeer   = lab.GoProgram(peersModule, "./remotedialer")
	relayPeer          = lab.GoProgram(peersModule, "./relay")
	konnectivityServer = lab.GoProgram(peersModule, "sigs.k8s.io/apiserver-network-proxy/cmd/server")
	konnectivityAgent  = lab.GoProgram(peersModule, "sigs.k8s.io/apiserver-network-proxy/cmd/agent")
)

type options struct {
	runs   int
	span   time.Duration
	only   *regexp.Regexp
	agents int
	write  bool
	// client and target are shell commands that replace the two ends of the connections, if set.
	client, target string
}

func main() {
	if token := os.Getenv(swarmVariable); token != "" && len(os.Args) == 3 {
		log.Fatal(swarm(os.Args[1], token, os.Args[2]))
	}
	o := options{only: regexp.MustCompile("")}
	flag.IntVar(&o.runs, "runs", 5, "how often each figure is measured; the median counts")
	flag.DurationVar(&o.span, "span", 2*time.Second, "how long one measurement of throughput takes")
	flag.IntVar(&o.agents, "agents", 5000, "the full size of the scale benchmark")
	flag.BoolVar(&o.write, "write", false, "rewrite the tables and the chart in docs")
	flag.Func("only", "measure only what this regular expression matches, of: down, up, eight, rtt, connect, rate, loaded, far, idle, api, links (or its part, loss), agents, snapshots",
		func(text string) (err error) {
			o.only, err = regexp.Compile("^(" + text + ")$")
			return err
		})
	flag.StringVar(&o.client, "client", "", "a shell command to run against each tunnel's $SOCKET and $TARGET, in place of all measurements")
	flag.StringVar(&o.target, "target", "", "a shell command that listens at $TARGET, in place of the usual target")
	against := flag.String("against", "", "the path of another postern: compare the clean link's figures with it, and do nothing else")
	flag.Parse()

	needs := []*lab.Need{lab.PosternAgent, targetProgram, remotedialerPeer, relayPeer, konnectivityServer, konnectivityAgent}
	if o.only.MatchString("api") {
		needs = append(needs, lab.NodeTools)
	}
	if o.only.String() == "^(snapshots)$" {
		needs = nil // they take minutes to build
	}
	parts := []func(lab.T, options) []table{compareTunnels, compareRequests, compareBadLinks, connectAgents, compareSnapshots}
	if o.client != "" {
		parts = append(parts[:0], runClient)
	}
	if *against != "" {
		other := lab.NewNeed("the other postern", func(string) (string, error) { return filepath.Abs(*against) })
		needs = []*lab.Need{targetProgram, other}
		parts = append(parts[:0], func(t lab.T, o options) []table { return compareBuilds(t, o, other) })
	}
	lab.Program(func(t lab.T) {
		if o.runs < 1 || o.span <= 0 || o.agents < 10 {
			t.Fatalf("-runs and -span must be positive, and -agents at least 10")
		}
		var missed []string
		for _, part := range parts {
			for _, result := range part(t, o) {
				fmt.Printf("\n%s\n", figures.Markdown(result.rows))
				missed = append(missed, result.missed...)
				if o.write && result.complete {
					must(t, result.publish())
				}
			}
		}
		// The figures depend on the machine and on what else it runs, so a miss is no error.
		if len(missed) > 0 {
			fmt.Printf("\nMissed the target for: %s\n", strings.Join(missed, "; "))
		}
	}, needs...)
}

func must(t lab.T, err error) {
	if err != nil {
		t.Fatalf("%v", err)
	}
}
