package mesh

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"sync/atomic"
	"time"

	"golang.zx2c4.com/wireguard/conn"
	"golang.zx2c4.com/wireguard/device"

	"github.com/postern-project/postern/host/podnet/internal/relay"
)

// batchSize is what a 64 KiB TCP segment is cut into. wireguard-go keeps that many buffers for each of its three readers.
const batchSize = 48

// bind is wireguard-go's way to the network. To it a peer has one endpoint, its session, and the route is chosen here.
type bind struct {
	*Mesh
	// wireguard-go closes a bind before it first opens it.
	opened atomic.Bool
}

// An arrival is a WireGuard packet from a known peer.
type arrival struct {
	from   *session
	packet []byte
}

func (b *bind) Open(uint16) ([]conn.ReceiveFunc, uint16, error) {
	b.opened.Store(true)
	return []conn.ReceiveFunc{b.receiver(b.readSocket), b.receiver(b.relayReader())}, Port, nil
}

func (b *bind) Close() error {
	if b.opened.Swap(false) {
		b.stop()
		return b.socket.conn.Close()
	}
	return nil
}

func (*bind) SetMark(uint32) error { return nil }
func (*bind) BatchSize() int       { return batchSize }

func (b *bind) ParseEndpoint(name string) (conn.Endpoint, error) {
	if s := b.directory.Load().byName[name].active(); s != nil {
		return s, nil
	}
	return nil, fmt.Errorf("no session with %s", name)
}

func isData(packet []byte) bool {
	return packet[0] == device.MessageTransportType && len(packet) > device.MessageKeepaliveSize
}

// Send never blocks, since that would hold up every peer.
func (b *bind) Send(packets [][]byte, endpoint conn.Endpoint) error {
	s, data, size := endpoint.(*session), 0, 0
	for _, packet := range packets {
		if size += len(packet); isData(packet) {
			data++
		}
	}
	defer b.outbound.leave(data)
	if kind := packets[0][0]; (kind == device.MessageResponseType || kind == device.MessageTransportType) && !s.keyed.Swap(true) {
		b.post(func() { s.update(time.Now()) })
	}
	switch r := s.route.Load(); {
	case r == nil:
	case r.direct():
		b.metrics.sentDirect.Add(float64(size))
		b.socket.send(r.address, packets...)
	default:
		b.metrics.sentRelayed.Add(float64(size))
		r.link.Send(relay.Data, s.peer.id, packets...)
	}
	return nil
}

// receiver hands out what read yields, as fast as the window allows.
func (b *bind) receiver(read func([]arrival) ([]arrival, error)) conn.ReceiveFunc {
	var all, left []arrival
	return func(buffers [][]byte, sizes []int, endpoints []conn.Endpoint) (count int, err error) {
		for len(left) == 0 {
			if all, err = read(all[:0]); err != nil {
				return 0, err
			}
			left = all
		}
		b.inbound.wait()
		count, data := min(len(left), len(buffers)), 0
		for i, a := range left[:count] {
			sizes[i], endpoints[i] = copy(buffers[i], a.packet), a.from
			if isData(a.packet) {
				data++
			}
		}
		left = left[count:]
		b.inbound.enter(data)
		return count, nil
	}
}

// admits keeps a flood of handshakes, each of which would hold a buffer, to its sender.
func (s *session) admits(packet []byte) bool {
	return s != nil && (packet[0] == device.MessageTransportType || s.handshakes.Allow())
}

func (b *bind) readSocket(arrivals []arrival) ([]arrival, error) {
	var (
		last   netip.AddrPort
		sender *session
		size   int
	)
	err := b.socket.read(func(from netip.AddrPort, packet []byte) {
		if id, ok := senderOf(packet); ok {
			if p := b.directory.Load().byID[id]; p != nil {
				b.discovered(p, route{address: from}, packet)
			}
			return
		}
		if from != last {
			last, sender = from, b.sources.lookup(from)
		}
		if sender.admits(packet) {
			arrivals, size = append(arrivals, arrival{sender, packet}), size+len(packet)
		}
	})
	b.metrics.receivedDirect.Add(float64(size))
	if errors.Is(err, net.ErrClosed) {
		return nil, net.ErrClosed
	}
	return arrivals, nil // any other error passes, but would end receiving for good
}

func (b *bind) relayReader() func([]arrival) ([]arrival, error) {
	var frame *relay.Frame // holds the packets that were last returned
	var packets [][]byte
	return func(arrivals []arrival) ([]arrival, error) {
		if frame != nil {
			frame.Release()
			frame = nil
		}
		var got relay.Received
		select {
		case got = <-b.relay.Frames:
		case <-b.stopped.Done():
			return nil, net.ErrClosed
		}
		frame, packets = got.Frame, got.AppendPackets(packets[:0])
		p, size := b.directory.Load().byID[got.Peer()], 0
		for _, packet := range packets {
			if id, ok := senderOf(packet); ok && p != nil && id == p.id {
				b.discovered(p, route{link: got.Link}, packet)
			} else if s := p.active(); s.admits(packet) {
				arrivals, size = append(arrivals, arrival{s, packet}), size+len(packet)
			}
		}
		b.metrics.receivedRelayed.Add(float64(size))
		return arrivals, nil
	}
}

// discovered checks a discovery message here, so that forged ones never reach the queue of real ones.
func (b *bind) discovered(p *peer, from route, packet []byte) {
	keys, err := p.sealer()
	if err != nil {
		return
	}
	limit := p.messages
	if s := p.active(); from.direct() && (s == nil || b.sources.lookup(from.address) != s) {
		limit = p.fromElsewhere
	}
	if m, ok := keys.open(packet); ok && limit.Allow() {
		b.post(func() { b.receive(p, from, m) })
	}
}

// A session is a conn.Endpoint. wireguard-go uses the address only to limit handshakes under load.

func (*session) ClearSrc()             {}
func (*session) SrcToString() string   { return "" }
func (*session) SrcIP() netip.Addr     { return netip.Addr{} }
func (s *session) DstToString() string { return s.peer.Name }
func (s *session) DstToBytes() []byte  { return slices.Clone(s.peer.id[:]) }
func (s *session) DstIP() netip.Addr   { return netip.AddrFrom16(s.peer.id) }
