// Package relay carries WireGuard packets through a server, for nodes that have
// no UDP path to each other. The server sees who sends to whom, and no more.
//
// A node upgrades an HTTPS request on the supervisor port, and both ends then send frames:
//
//	kind (1 byte) | payload length (3) | peer (16) | payload
//
// The peer is the receiver in a frame to the server, and the sender in one from it.
// The payload is one or more packets, each after its length in 2 bytes.
package relay

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"sync"
	"time"

	"github.com/postern-project/postern/host/internal/wgkey"
)

// A Kind says what a frame carries. A kind that is not known is skipped, so that releases can mix.
type Kind byte

// The kinds of frame.
const (
	// Data holds WireGuard's packets.
	Data Kind = 1 + iota
	// Discovery holds the messages that find paths. They have their own queue, and do not wait behind data.
	Discovery
	keepalive
	// seenAt tells a node its own address as the server sees it. Port 0 means that only the IP is known.
	seenAt
)

const (
	headerSize = 4 + len(wgkey.ID{})
	// maxFrame holds the packets that one 64 KiB TCP segment is cut into.
	maxFrame = 72 << 10
	// MaxPacket leaves room above the largest packet of the pod network.
	MaxPacket = 2 << 10
)

var errMalformed = errors.New("malformed relay frame")

// Frames come in a few sizes, so that a small one does not hold a large buffer.
var (
	frameSizes = [...]int{256, 2 << 10, 16 << 10, maxFrame}
	framePools [len(frameSizes)]sync.Pool
)

// A Frame is well formed. Its last user calls Release.
type Frame struct {
	bytes  []byte
	pool   *sync.Pool
	queued time.Time
}

func allocate(size int) *Frame {
	class := 0
	for frameSizes[class] < size {
		class++
	}
	f, ok := framePools[class].Get().(*Frame)
	if !ok {
		f = &Frame{bytes: make([]byte, frameSizes[class]), pool: &framePools[class]}
	}
	f.bytes = f.bytes[:size]
	return f
}

// Release ends the use of the frame and its packets.
func (f *Frame) Release() { f.pool.Put(f) }

// Kind returns what the frame carries.
func (f *Frame) Kind() Kind { return Kind(f.bytes[0]) }

// Peer returns the node at the other end.
func (f *Frame) Peer() wgkey.ID { return wgkey.ID(f.bytes[4:headerSize]) }

func (f *Frame) setPeer(peer wgkey.ID) { copy(f.bytes[4:], peer[:]) }

// AppendPackets appends the packets, which stay a part of the frame.
func (f *Frame) AppendPackets(packets [][]byte) [][]byte {
	for rest := f.bytes[headerSize:]; len(rest) > 0; {
		var packet []byte
		packet, rest = cutPacket(rest)
		packets = append(packets, packet)
	}
	return packets
}

// cutPacket returns nil if payload does not start with a whole packet.
func cutPacket(payload []byte) (packet, rest []byte) {
	if len(payload) < 2 {
		return nil, nil
	}
	size := int(binary.BigEndian.Uint16(payload))
	if size == 0 || size > MaxPacket || size > len(payload)-2 {
		return nil, nil
	}
	return payload[2 : 2+size], payload[2+size:]
}

// pack makes a frame of as many packets as fit, each of 1 to MaxPacket bytes, and returns the others.
func pack(kind Kind, peer wgkey.ID, packets ...[]byte) (f *Frame, rest [][]byte) {
	size, count := headerSize, 0
	for ; count < len(packets) && size+2+len(packets[count]) <= maxFrame; count++ {
		size += 2 + len(packets[count])
	}
	f = allocate(size)
	f.bytes = binary.BigEndian.AppendUint32(f.bytes[:0], uint32(kind)<<24|uint32(size-headerSize))
	f.bytes = append(f.bytes, peer[:]...)
	for _, packet := range packets[:count] {
		f.bytes = append(binary.BigEndian.AppendUint16(f.bytes, uint16(len(packet))), packet...)
	}
	return f, packets[count:]
}

func readFrame(r io.Reader) (*Frame, error) {
	var header [headerSize]byte
	if _, err := io.ReadFull(r, header[:]); err != nil {
		return nil, err
	}
	size := headerSize + int(binary.BigEndian.Uint32(header[:])&0xffffff)
	if size > maxFrame {
		return nil, fmt.Errorf("%w: it has %d bytes, and the limit is %d", errMalformed, size, maxFrame)
	}
	f := allocate(size)
	copy(f.bytes, header[:])
	_, err := io.ReadFull(r, f.bytes[headerSize:])
	for rest := f.bytes[headerSize:]; err == nil && len(rest) > 0; {
		var packet []byte
		if packet, rest = cutPacket(rest); packet == nil {
			err = fmt.Errorf("%w: a packet's length is wrong", errMalformed)
		}
	}
	if err != nil {
		f.Release()
		return nil, err
	}
	return f, nil
}
