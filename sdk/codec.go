package sdk

import (
	"errors"
	"net/netip"
	"strconv"
	"time"

	"github.com/postern-project/postern/sdk/wire"
)

// Tags are never reused or renumbered: compiled modules depend on them.
const (
	tagHost          wire.Tag = 1
	tagAskedPort     wire.Tag = 2
	tagIP            wire.Tag = 3
	tagPort          wire.Tag = 4
	tagKind          wire.Tag = 5
	tagInClusterCIDR wire.Tag = 6
	tagCIDRNode      wire.Tag = 7
	tagNode          wire.Tag = 8
	tagPod           wire.Tag = 9
	tagService       wire.Tag = 10
	tagServerIsNode  wire.Tag = 11
	tagMode          wire.Tag = 12
	tagTime          wire.Tag = 13
	tagCaller        wire.Tag = 14
	tagSharedAddress wire.Tag = 15
	tagCanRelay      wire.Tag = 16
	tagRanking       wire.Tag = 17

	// Nodes, pods and Services share one set of tags.
	tagName            wire.Tag = 1
	tagNamespace       wire.Tag = 2
	tagLabels          wire.Tag = 3
	tagConnected       wire.Tag = 4
	tagTakesPodTraffic wire.Tag = 5
	tagLocal           wire.Tag = 6
	tagServiceAccount  wire.Tag = 7
	tagHostNetwork     wire.Tag = 8
	tagPortName        wire.Tag = 9
	tagResponsive      wire.Tag = 10
	tagSilent          wire.Tag = 11
	tagServices        wire.Tag = 12

	tagAction     wire.Tag = 1
	tagReason     wire.Tag = 2
	tagTarget     wire.Tag = 3
	tagSelector   wire.Tag = 4
	tagFallback   wire.Tag = 5
	tagLimitKey   wire.Tag = 6
	tagLimitCount wire.Tag = 7
	tagLimitPer   wire.Tag = 8
)

// AppendWire appends the request as the ABI lays it out.
func (r *Request) AppendWire(b []byte) []byte {
	b = wire.AppendText(b, tagHost, r.Host)
	b = wire.AppendUint(b, tagAskedPort, uint64(r.AskedPort), 2)
	if r.IP.IsValid() {
		ip := r.IP.As16()
		if r.IP.Unmap().Is4() {
			b = wire.Append(b, tagIP, string(ip[12:]))
		} else {
			b = wire.Append(b, tagIP, string(ip[:]))
		}
	}
	b = wire.AppendUint(b, tagPort, uint64(r.Port), 2)
	b = wire.AppendUint(b, tagKind, uint64(r.Kind), 1)
	b = wire.AppendFlag(b, tagInClusterCIDR, r.InClusterCIDR)
	b = r.CIDRNode.append(b, tagCIDRNode)
	b = r.Node.append(b, tagNode)
	b = r.Pod.append(b)
	b = r.Service.append(b)
	b = wire.AppendFlag(b, tagServerIsNode, r.ServerIsNode)
	b = wire.AppendText(b, tagMode, string(r.Mode))
	if !r.Time.IsZero() {
		b = wire.AppendUint(b, tagTime, uint64(r.Time.UnixNano()), 8)
	}
	b = wire.AppendUint(b, tagCaller, uint64(r.Caller), 1)
	b = wire.AppendFlag(b, tagSharedAddress, r.SharedAddress)
	b = wire.AppendFlag(b, tagCanRelay, r.CanRelay)
	return wire.AppendUint(b, tagRanking, uint64(r.Ranking), 1)
}

// ParseRequest reads what [Request.AppendWire] wrote. It skips records that a
// later version has added.
func ParseRequest(message string) (*Request, error) {
	r := &Request{}
	if err := r.parse(message); err != nil {
		return nil, err
	}
	return r, nil
}

// parse and its like below do without a [wire.Reader], whose calls would be a third of a decision.
func (r *Request) parse(message string) error {
	for size := 0; message != ""; message = message[size:] {
		if size = wire.Size(message); size == 0 {
			return wire.ErrTruncated
		}
		var err error
		switch value := message[wire.HeaderSize:size]; wire.TagOf(message) {
		case tagHost:
			r.Host = value
		case tagAskedPort:
			r.AskedPort = uint16(wire.Uint(value))
		case tagIP:
			r.IP, err = parseIP(value)
		case tagPort:
			r.Port = uint16(wire.Uint(value))
		case tagKind:
			r.Kind = Kind(wire.Uint(value))
		case tagInClusterCIDR:
			r.InClusterCIDR = wire.Flag(value)
		case tagCIDRNode:
			err = r.CIDRNode.parse(value)
		case tagNode:
			err = r.Node.parse(value)
		case tagPod:
			err = r.Pod.parse(value)
		case tagService:
			err = r.Service.parse(value)
		case tagServerIsNode:
			r.ServerIsNode = wire.Flag(value)
		case tagMode:
			r.Mode = Mode(value)
		case tagTime:
			if nanos := int64(wire.Uint(value)); nanos != 0 {
				r.Time = time.Unix(0, nanos).UTC()
			}
		case tagCaller:
			r.Caller = Caller(wire.Uint(value))
		case tagSharedAddress:
			r.SharedAddress = wire.Flag(value)
		case tagCanRelay:
			r.CanRelay = wire.Flag(value)
		case tagRanking:
			r.Ranking = Ranking(wire.Uint(value))
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func parseIP(value string) (netip.Addr, error) {
	switch len(value) {
	case 4:
		return netip.AddrFrom4([4]byte{value[0], value[1], value[2], value[3]}), nil
	case 16:
		return netip.AddrFrom16([16]byte([]byte(value))).Unmap(), nil
	}
	return netip.Addr{}, errors.New("an address is neither 4 nor 16 bytes long")
}

func (n *Node) append(b []byte, tag wire.Tag) []byte {
	if *n == (Node{}) {
		return b
	}
	b, mark := wire.Begin(b, tag)
	b = wire.AppendText(b, tagName, n.Name)
	b = wire.AppendText(b, tagLabels, n.Labels.records)
	b = wire.AppendFlag(b, tagConnected, n.Connected)
	b = wire.AppendFlag(b, tagTakesPodTraffic, n.TakesPodTraffic)
	b = wire.AppendFlag(b, tagLocal, n.Local)
	b = wire.AppendFlag(b, tagResponsive, n.Responsive)
	b = wire.AppendFlag(b, tagSilent, n.Silent)
	return wire.End(b, mark)
}

func (n *Node) parse(message string) error {
	for size := 0; message != ""; message = message[size:] {
		if size = wire.Size(message); size == 0 {
			return wire.ErrTruncated
		}
		switch value := message[wire.HeaderSize:size]; wire.TagOf(message) {
		case tagName:
			n.Name = value
		case tagLabels:
			n.Labels = Labels{value}
		case tagConnected:
			n.Connected = wire.Flag(value)
		case tagTakesPodTraffic:
			n.TakesPodTraffic = wire.Flag(value)
		case tagLocal:
			n.Local = wire.Flag(value)
		case tagResponsive:
			n.Responsive = wire.Flag(value)
		case tagSilent:
			n.Silent = wire.Flag(value)
		}
	}
	return nil
}

func (p *Pod) append(b []byte) []byte {
	if *p == (Pod{}) {
		return b
	}
	b, mark := wire.Begin(b, tagPod)
	b = wire.AppendText(b, tagName, p.Name)
	b = wire.AppendText(b, tagNamespace, p.Namespace)
	b = wire.AppendText(b, tagLabels, p.Labels.records)
	b = wire.AppendText(b, tagServiceAccount, p.ServiceAccount)
	b = wire.AppendFlag(b, tagHostNetwork, p.HostNetwork)
	b = wire.AppendText(b, tagServices, p.Services.records)
	return wire.End(b, mark)
}

func (p *Pod) parse(message string) error {
	for size := 0; message != ""; message = message[size:] {
		if size = wire.Size(message); size == 0 {
			return wire.ErrTruncated
		}
		switch value := message[wire.HeaderSize:size]; wire.TagOf(message) {
		case tagName:
			p.Name = value
		case tagNamespace:
			p.Namespace = value
		case tagLabels:
			p.Labels = Labels{value}
		case tagServiceAccount:
			p.ServiceAccount = value
		case tagHostNetwork:
			p.HostNetwork = wire.Flag(value)
		case tagServices:
			p.Services = Names{value}
		}
	}
	return nil
}

func (s *Service) append(b []byte) []byte {
	if *s == (Service{}) {
		return b
	}
	b, mark := wire.Begin(b, tagService)
	b = wire.AppendText(b, tagName, s.Name)
	b = wire.AppendText(b, tagNamespace, s.Namespace)
	b = wire.AppendText(b, tagLabels, s.Labels.records)
	b = wire.AppendText(b, tagPortName, s.PortName)
	return wire.End(b, mark)
}

func (s *Service) parse(message string) error {
	for size := 0; message != ""; message = message[size:] {
		if size = wire.Size(message); size == 0 {
			return wire.ErrTruncated
		}
		switch value := message[wire.HeaderSize:size]; wire.TagOf(message) {
		case tagName:
			s.Name = value
		case tagNamespace:
			s.Namespace = value
		case tagLabels:
			s.Labels = Labels{value}
		case tagPortName:
			s.PortName = value
		}
	}
	return nil
}

// AppendWire appends the decision as the ABI lays it out.
func (d Decision) AppendWire(b []byte) []byte {
	b = wire.AppendUint(b, tagAction, uint64(d.Action), 1)
	b = wire.AppendText(b, tagReason, d.Reason)
	b = wire.AppendText(b, tagTarget, d.Node)
	b = wire.AppendText(b, tagSelector, d.Selector)
	b = wire.AppendFlag(b, tagFallback, d.Fallback)
	if d.Limit.Key == "" && d.Limit.Count == 0 && d.Limit.Per == 0 {
		return b
	}
	b = wire.AppendText(b, tagLimitKey, d.Limit.Key)
	b = wire.AppendUint(b, tagLimitCount, uint64(d.Limit.Count), 4)
	return wire.AppendUint(b, tagLimitPer, uint64(d.Limit.Per), 8)
}

// ParseDecision reads what [Decision.AppendWire] wrote. It checks the layout;
// whether the decision makes sense is for the host to say.
func ParseDecision(message string) (Decision, error) {
	var d Decision
	records := wire.NewReader(message)
	for records.Next() {
		switch value := records.Value(); records.Tag {
		case tagAction:
			if len(value) != 1 {
				return Decision{}, errors.New("the action is not one byte long")
			}
			d.Action = Action(value[0])
		case tagReason:
			d.Reason = value
		case tagTarget:
			d.Node = value
		case tagSelector:
			d.Selector = value
		case tagFallback:
			d.Fallback = wire.Flag(value)
		case tagLimitKey:
			d.Limit.Key = value
		case tagLimitCount:
			d.Limit.Count = uint32(wire.Uint(value))
		case tagLimitPer:
			d.Limit.Per = time.Duration(wire.Uint(value))
		default:
			if !records.Tag.Optional() {
				return Decision{}, unknownRecord(records.Tag)
			}
		}
	}
	return d, records.Err()
}

func unknownRecord(tag wire.Tag) error {
	return errors.New("record " + strconv.Itoa(int(tag)) + " is unknown to this version")
}
