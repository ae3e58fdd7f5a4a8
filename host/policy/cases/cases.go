// Package cases reads files of test cases, and runs them through a compiled policy.
package cases

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"time"

	"go.yaml.in/yaml/v3"

	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/host/textfile"
	"github.com/postern-project/postern/sdk"
)

const maxFileSize = 4 << 20

// Case is one request and the answer that it should get.
type Case struct {
	Name     string
	Place    string // FILE:LINE
	Settings json.RawMessage
	Request  sdk.Request
	Want     sdk.Decision
	// WantRank takes the place of Want if the request has a Ranking.
	WantRank int32
	// Refusal, if set, is part of the words in which the module should refuse
	// the settings. No request is put then.
	Refusal string
}

type document struct {
	Settings yaml.Node   `yaml:"settings"`
	Cases    []yaml.Node `yaml:"cases"`
}

type entry struct {
	Name     string    `yaml:"name"`
	Settings yaml.Node `yaml:"settings"`
	Request  *request  `yaml:"request"`
	Expect   expect    `yaml:"expect"`
}

type expect struct {
	Action   string `yaml:"action"`
	Reason   string `yaml:"reason"`
	Node     string `yaml:"node"`
	Selector string `yaml:"selector"`
	Fallback bool   `yaml:"fallback"`
	Refusal  string `yaml:"refusal"`
	Limit    limit  `yaml:"limit"`
	Rank     *int32 `yaml:"rank"`
}

type limit struct {
	Key   string        `yaml:"key"`
	Count uint32        `yaml:"count"`
	Per   time.Duration `yaml:"per"`
}

type request struct {
	Host          string  `yaml:"host"`
	AskedPort     port    `yaml:"asked-port"`
	IP            string  `yaml:"ip"`
	Port          port    `yaml:"port"`
	Kind          string  `yaml:"kind"`
	InClusterCIDR bool    `yaml:"in-cluster-cidr"`
	CIDRNode      node    `yaml:"cidr-node"`
	Node          node    `yaml:"node"`
	Pod           pod     `yaml:"pod"`
	Service       service `yaml:"service"`
	ServerIsNode  bool    `yaml:"server-is-node"`
	Mode          string  `yaml:"mode"`
	Time          string  `yaml:"time"`
	Caller        string  `yaml:"caller"`
	SharedAddress bool    `yaml:"shared-address"`
	CanRelay      bool    `yaml:"can-relay"`
	Ranking       string  `yaml:"ranking"`
}

type node struct {
	Name            string            `yaml:"name"`
	Labels          map[string]string `yaml:"labels"`
	Connected       bool              `yaml:"connected"`
	TakesPodTraffic bool              `yaml:"takes-pod-traffic"`
	Local           bool              `yaml:"local"`
	Responsive      bool              `yaml:"responsive"`
	Silent          bool              `yaml:"silent"`
}

type pod struct {
	Namespace      string            `yaml:"namespace"`
	Name           string            `yaml:"name"`
	Labels         map[string]string `yaml:"labels"`
	ServiceAccount string            `yaml:"service-account"`
	HostNetwork    bool              `yaml:"host-network"`
	Services       []string          `yaml:"services"`
}

type service struct {
	Namespace string            `yaml:"namespace"`
	Name      string            `yaml:"name"`
	Labels    map[string]string `yaml:"labels"`
	PortName  string            `yaml:"port-name"`
}

// Read returns the cases in a file. A file without any is an error, so that a
// test cannot pass by testing nothing.
func Read(path string) ([]Case, error) {
	text, err := textfile.Read(path, maxFileSize)
	if err != nil {
		return nil, err
	}
	return parse(path, text)
}

func parse(path string, text []byte) ([]Case, error) {
	roots, err := textfile.ParseYAML(path, text)
	if err != nil {
		return nil, err
	}
	var all []Case
	for _, root := range roots {
		doc, err := decode[document](path, root)
		if err != nil {
			return nil, err
		}
		shared, err := readSettings(path, &doc.Settings)
		if err != nil {
			return nil, err
		}
		for i := range doc.Cases {
			c, err := parseCase(path, &doc.Cases[i], shared)
			if err != nil {
				return nil, err
			}
			c.Name = cmp.Or(c.Name, fmt.Sprintf("case %d", len(all)+1))
			all = append(all, c)
		}
	}
	if len(all) == 0 {
		return nil, fmt.Errorf("%s holds no cases; list them under cases:, each with a request and an expect", path)
	}
	return all, nil
}

func parseCase(path string, at *yaml.Node, shared json.RawMessage) (Case, error) {
	e, err := decode[entry](path, at)
	if err != nil {
		return Case{}, err
	}
	c := Case{Name: e.Name, Place: fmt.Sprintf("%s:%d", path, at.Line), Settings: shared, Refusal: e.Expect.Refusal}
	if !e.Settings.IsZero() {
		if c.Settings, err = readSettings(path, &e.Settings); err != nil {
			return Case{}, err
		}
	}
	switch {
	case c.Refusal != "" && (e.Request != nil || e.Expect != expect{Refusal: c.Refusal}):
		err = errors.New("a case that expects a refusal takes no request and expects nothing else")
	case c.Refusal != "":
	case e.Request == nil:
		err = errors.New("the case has no request")
	case (e.Request.Ranking != "") != (e.Expect.Rank != nil) || e.Expect.Rank != nil && e.Expect != expect{Rank: e.Expect.Rank}:
		err = errors.New("a request with a ranking expects a rank and nothing else, and no other request does")
	case e.Expect.Rank != nil:
		c.WantRank = *e.Expect.Rank
		c.Request, err = e.Request.facts()
	default:
		if c.Want, err = e.Expect.decision(); err == nil {
			c.Request, err = e.Request.facts()
		}
	}
	if err != nil {
		return Case{}, fmt.Errorf("%s: %w", c.Place, err)
	}
	return c, nil
}

// ReadSettings returns the settings in a YAML or JSON file that holds nothing else.
func ReadSettings(path string) (json.RawMessage, error) {
	text, err := textfile.Read(path, maxFileSize)
	if err != nil {
		return nil, err
	}
	roots, err := textfile.ParseYAML(path, text)
	switch {
	case err != nil || len(roots) == 0:
		return nil, err
	case len(roots) > 1:
		return nil, fmt.Errorf("%s:%d: a second document; keep one", path, roots[1].Line)
	}
	return readSettings(path, roots[0])
}

func readSettings(path string, at *yaml.Node) (json.RawMessage, error) {
	switch at.ShortTag() {
	case "!!null":
		return nil, nil
	case "!!map":
		settings, err := config.ToJSON(path, at)
		if err != nil && !strings.HasPrefix(err.Error(), path) {
			err = fmt.Errorf("%s:%d: %w", path, at.Line, err)
		}
		return settings, err
	}
	return nil, fmt.Errorf("%s:%d: settings: expected key: value pairs", path, at.Line)
}

func (e expect) decision() (sdk.Decision, error) {
	action, err := oneOf("expect.action", e.Action,
		sdk.ActionPass, sdk.ActionDirect, sdk.ActionDeny, sdk.ActionUnavailable, sdk.ActionTunnel, sdk.ActionTunnelAny, sdk.ActionRelay)
	return sdk.Decision{Action: action, Reason: e.Reason, Node: e.Node, Selector: e.Selector, Fallback: e.Fallback, Limit: sdk.Limit(e.Limit)}, err
}

// facts fills in what the host would never leave out.
func (r *request) facts() (sdk.Request, error) {
	out := sdk.Request{
		Host: cmp.Or(r.Host, r.IP), AskedPort: uint16(cmp.Or(r.AskedPort, r.Port)), Port: uint16(r.Port),
		InClusterCIDR: r.InClusterCIDR, CIDRNode: r.CIDRNode.facts(), Node: r.Node.facts(),
		Pod: sdk.Pod{
			Namespace: r.Pod.Namespace, Name: r.Pod.Name, Labels: sdk.NewLabels(r.Pod.Labels),
			ServiceAccount: r.Pod.ServiceAccount, HostNetwork: r.Pod.HostNetwork, Services: sdk.NewNames(r.Pod.Services...),
		},
		Service: sdk.Service{
			Namespace: r.Service.Namespace, Name: r.Service.Name, Labels: sdk.NewLabels(r.Service.Labels), PortName: r.Service.PortName,
		},
		ServerIsNode: r.ServerIsNode, Time: time.Now(), SharedAddress: r.SharedAddress, CanRelay: r.CanRelay,
	}
	ip, err := netip.ParseAddr(cmp.Or(r.IP, r.Host))
	switch out.IP = ip.Unmap().WithZone(""); {
	case out.Host == "" || out.Port == 0:
		return out, errors.New("the request needs a port, and a host or an ip")
	case err != nil && r.IP != "":
		return out, fmt.Errorf("request.ip: %q is not an IP address; a name goes under host", r.IP)
	case err != nil && strings.ContainsAny(r.Host, ":/[ "):
		return out, fmt.Errorf("request.host: %q is not a name or an address; leave out brackets, and give the port under port", r.Host)
	case r.Kind == "" && (out.Pod != sdk.Pod{} || out.Node != sdk.Node{}):
		return out, errors.New("a request with a pod or a node needs a kind: pod, kubelet or node-port")
	}
	if out.Kind, err = oneOf("request.kind", cmp.Or(r.Kind, "other"), sdk.KindOther, sdk.KindKubelet, sdk.KindNodePort, sdk.KindPod, sdk.KindService); err != nil {
		return out, err
	}
	if out.Mode, err = oneOf("request.mode", cmp.Or(r.Mode, "agent"), sdk.ModeDisabled, sdk.ModeAgent, sdk.ModePod, sdk.ModeCluster); err != nil {
		return out, err
	}
	if out.Caller, err = oneOf("request.caller", cmp.Or(r.Caller, "cluster"), sdk.CallerCluster, sdk.CallerControlPlane); err != nil {
		return out, err
	}
	if r.Ranking != "" {
		if out.Ranking, err = oneOf("request.ranking", r.Ranking, sdk.RankingEndpoints, sdk.RankingOwners); err != nil {
			return out, err
		}
	}
	if r.Time != "" {
		if out.Time, err = time.Parse(time.RFC3339, r.Time); err != nil {
			return out, fmt.Errorf("request.time: %q is not a time such as 2030-01-31T09:00:00Z", r.Time)
		}
	}
	return out, nil
}

func (n node) facts() sdk.Node {
	return sdk.Node{
		Name: n.Name, Labels: sdk.NewLabels(n.Labels), Connected: n.Connected, TakesPodTraffic: n.TakesPodTraffic,
		Local: n.Local, Responsive: n.Responsive, Silent: n.Silent,
	}
}

func oneOf[T sdk.Action | sdk.Kind | sdk.Mode | sdk.Caller | sdk.Ranking](key, text string, values ...T) (T, error) {
	names := make([]string, len(values))
	for i, v := range values {
		names[i] = fmt.Sprint(v)
	}
	i := slices.Index(names, strings.ToLower(text))
	if i < 0 {
		return values[0], fmt.Errorf("%s: %q is not one of %s", key, text, strings.Join(names, ", "))
	}
	return values[i], nil
}
