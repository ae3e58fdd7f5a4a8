//go:build linux

package main

import (
	"errors"
	"fmt"
	"io"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/postern-project/postern/host/egress"
	"github.com/postern-project/postern/host/plaintext"
	"github.com/postern-project/postern/sdk"
)

func init() { register(explainCommand) }

func explainCommand() *cobra.Command {
	var request egress.ExplainRequest
	var caller string
	cmd := &cobra.Command{
		Use:   "explain TARGET",
		Short: "Say how the API server's connection to a target is routed, and why",
		Long: `Explain asks the running server what a target resolves to, what each policy
answers, which route results, and how the node's agent is. The server uses the
same code as for a real connection.

TARGET is HOST:PORT, pod/NAMESPACE/NAME:PORT, svc/NAMESPACE/NAME:PORT or
node/NAME, which stands for the node's kubelet. A Service's port may be given
by name, and left out if it has only one.

Only --dial shows what the agent and the destination will do. It connects, sends
nothing, and says which hop failed. The exit status is 1 if the connection fails,
or is known to fail without a dial.`,
		Example: `  postern explain svc/cert-manager/cert-manager-webhook:443 --dial
  postern explain pod/default/web:8080
  postern explain node/edge-1
  postern explain 10.42.0.3:8080 -o json`,
		Args: func(_ *cobra.Command, args []string) error {
			if len(args) != 1 {
				return errors.New("give one target: HOST:PORT, pod/NAMESPACE/NAME:PORT, svc/NAMESPACE/NAME:PORT or node/NAME")
			}
			return nil
		},
		ValidArgsFunction: cobra.NoFileCompletions,
		RunE: func(cmd *cobra.Command, args []string) error {
			request.Target = args[0]
			switch caller {
			case sdk.CallerCluster.String():
			case sdk.CallerControlPlane.String():
				request.Caller = sdk.CallerControlPlane
			default:
				return fmt.Errorf("--caller is cluster or controlplane, not %q", caller)
			}
			e, err := callServer[egress.Explanation](cmd, egress.ExplainPath, request)
			if err != nil {
				return err
			}
			err = printAs(cmd, e, printExplanation)
			if err == nil && e.Failure != nil {
				return fmt.Errorf("no connection to %s (%d %s)", e.Asked, e.Failure.Status, e.Failure.Reason)
			}
			return err
		},
	}
	cmd.Flags().BoolVar(&request.Dial, "dial", false, "Make the connection too, and say which hop fails")
	cmd.Flags().StringVar(&caller, "caller", sdk.CallerCluster.String(), "Which selection asks: cluster, or controlplane for a webhook given by URL")
	return addOutputFlag(addClientFlags(cmd))
}

func printExplanation(w io.Writer, e egress.Explanation) error {
	var text strings.Builder
	line := func(label, format string, args ...any) {
		fmt.Fprintf(&text, "%-10s %s\n", label, plaintext.Line(fmt.Sprintf(format, args...), 2*maxCellSize))
	}
	if e.Asked == e.Target {
		line("Target", "%s", e.Target)
	} else {
		line("Target", "%s is %s", e.Asked, e.Target)
	}
	line("Mode", "%s", e.Mode)
	for _, step := range e.Steps {
		text.WriteString("\n")
		line("Address", "%s: %s", step.Address, describeStep(step))
		for _, answer := range step.Answers {
			line("  policy", "%s", describeAnswer(answer))
		}
		for _, dial := range step.Dials {
			switch {
			case dial.Failure != nil:
				line("  dial", "%s: %s", dial.Way(), dial.Failure.Cause)
			case e.Dialed:
				line("  dial", "%s: connected in %s", dial.Way(), showSeconds(dial.Seconds))
			default:
				line("  route", "%s", dial.Way())
			}
		}
	}
	text.WriteString("\n")
	for _, agent := range e.Agents {
		line("Agent", "%s", describeAgent(agent))
	}
	switch f := e.Failure; {
	case f != nil:
		bare := *f
		bare.Cure = ""
		line("Result", "%s", bare.Error())
		line("Failed at", "%s", f.Hop)
		if f.Cure != "" {
			line("To do", "%s", f.Cure)
		}
	case e.Dialed:
		line("Result", "connected to %s in %s, route: %s", e.Route.Address, showSeconds(e.Seconds), e.Route.Way())
	default:
		line("Result", "would dial %s, route: %s (not tried; add --dial)", e.Route.Address, e.Route.Way())
	}
	_, err := io.WriteString(w, text.String())
	return err
}

func describeStep(s egress.Step) string {
	var text string
	switch {
	case s.Kind == "service":
		return "service " + s.Service
	case s.Kind == "kubelet":
		text = "the kubelet of node " + s.Node
	case s.Kind == "pod":
		text = "pod " + s.Pod + " on node " + s.Node
	case s.Pod != "":
		text = "a host port of pod " + s.Pod + " on node " + s.Node
	case s.Node != "":
		text = "a port of node " + s.Node
	case s.CIDRNode != "":
		text = "in the pod CIDR of node " + s.CIDRNode + ", but no known pod's"
	case s.InClusterCIDR:
		text = "in the cluster CIDR, but no known pod's"
	default:
		text = "no node, pod or service port that the server knows"
	}
	if s.Service != "" {
		text += ", an endpoint of " + s.Service
	}
	return text
}

func describeAnswer(a egress.Answer) string {
	name, said := a.Module, a.Decision
	if a.Monitor {
		name += " (monitor only)"
	}
	if a.Error != "" {
		said = "failed: " + a.Error
	}
	return fmt.Sprintf("%s -> %s [%s]", name, said, showSeconds(a.Seconds))
}

func describeAgent(a egress.AgentState) string {
	text := a.Node + ": not connected"
	if a.Connected {
		text = fmt.Sprintf("%s: connected for %s, %s mode, version %s, round trip %s",
			a.Node, showSeconds(time.Since(a.Since).Seconds()), a.Mode, a.Version, showSeconds(a.RoundTripSeconds))
	}
	if a.Late {
		text += "; its heartbeat is overdue"
	}
	if a.Draining {
		text += "; it is stopping"
	}
	if a.Local {
		text += " (this server's own node)"
	}
	return text
}

// showSeconds keeps two or three digits.
func showSeconds(seconds float64) string {
	d := time.Duration(seconds * float64(time.Second))
	unit := time.Microsecond
	for unit < time.Second && d >= 100*unit {
		unit *= 10
	}
	return d.Round(unit).String()
}
