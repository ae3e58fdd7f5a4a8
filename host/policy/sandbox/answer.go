package sandbox

import (
	"errors"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"

	"k8s.io/apimachinery/pkg/labels"

	"github.com/postern-project/postern/host/plaintext"
	"github.com/postern-project/postern/sdk"
)

const (
	maxReason       = 200
	maxNodeName     = 253
	maxSelector     = 1024
	maxLimitKey     = 256
	maxLimitCount   = 1_000_000_000
	cachedSelectors = 256
)

// Answer is a decision that the host has checked. Its text is safe to show.
type Answer struct {
	sdk.Decision
	// Nodes is the parsed Selector of a tunnel-any decision.
	Nodes labels.Selector
}

func (m *Module) readAnswer(reply []byte) (Answer, error) {
	d, err := sdk.ParseDecision(string(reply))
	if err == nil {
		err = checkDecision(d)
	}
	answer := Answer{Decision: d}
	if err == nil && d.Action == sdk.ActionTunnelAny {
		answer.Nodes, err = m.selectors.parse(d.Selector)
	}
	if err != nil {
		return Answer{}, fmt.Errorf("its answer is invalid: %s", firstLine(err.Error()))
	}
	answer.Reason = plaintext.Line(d.Reason, maxReason)
	return answer, nil
}

func checkDecision(d sdk.Decision) error {
	switch {
	case d.Action > sdk.ActionRelay:
		return fmt.Errorf("action %d is unknown to this version", d.Action)
	case d.Limit != sdk.Limit{} && (d.Limit.Count < 1 || d.Limit.Count > maxLimitCount || d.Limit.Per <= 0):
		return fmt.Errorf("a rate limit needs a count from 1 to %d, and a positive period", maxLimitCount)
	case len(d.Limit.Key) > maxLimitKey || plaintext.Line(d.Limit.Key, 2*maxLimitKey) != d.Limit.Key:
		return fmt.Errorf("a rate limit's key is one line of text, of up to %d bytes", maxLimitKey)
	case d.Action == sdk.ActionTunnel && !isNodeName(d.Node):
		return fmt.Errorf("%q is not a node's name", plaintext.Line(d.Node, 64))
	case d.Action != sdk.ActionTunnel && d.Node != "":
		return fmt.Errorf("%s takes no node", d.Action)
	case d.Action != sdk.ActionTunnelAny && d.Selector != "":
		return fmt.Errorf("%s takes no selector", d.Action)
	case d.Action != sdk.ActionTunnel && d.Action != sdk.ActionTunnelAny && d.Fallback:
		return fmt.Errorf("%s takes no fallback", d.Action)
	}
	return nil
}

// isNodeName checks only the length and the alphabet, which keep the name safe
// to show; a name that no node has simply finds no agent.
func isNodeName(name string) bool {
	return name != "" && len(name) <= maxNodeName && !strings.ContainsFunc(name, func(c rune) bool {
		return (c < 'a' || c > 'z') && (c < '0' || c > '9') && c != '-' && c != '.'
	})
}

// selectors remembers the first few, since parsing costs more than deciding.
type selectors struct {
	parsed sync.Map // of text to labels.Selector
	count  atomic.Int64
}

func (s *selectors) parse(text string) (labels.Selector, error) {
	if known, ok := s.parsed.Load(text); ok {
		return known.(labels.Selector), nil
	}
	if plaintext.Line(text, maxSelector) != text {
		return nil, errors.New("the selector is too long or not one line of text")
	}
	selector, err := labels.Parse(text)
	if err != nil {
		return nil, fmt.Errorf("%q is not a label selector: %w", plaintext.Line(text, 64), err)
	}
	if s.count.Add(1) <= cachedSelectors {
		s.parsed.Store(text, selector)
	}
	return selector, nil
}
