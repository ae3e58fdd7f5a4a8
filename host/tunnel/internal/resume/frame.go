package resume

import (
	"encoding/binary"
	"fmt"
)

// A frame is a kind, and for some kinds a big-endian number. Only data and the
// two ends count towards offsets and are sent again; the rest belong to one Wire.
type frameKind byte

const (
	frameSync  frameKind = iota + 1 // first on each Wire; 64 bits: the count received so far
	frameAck                        // 64 bits: the same, later
	frameBeat                       // a sign of life
	framePing                       // one that asks for framePong
	framePong                       //
	frameData                       // 32 bits: so many bytes follow
	frameAsk                        // acknowledge what came before
	frameEnd                        // no more data
	frameAbort                      // no more data, and some may be missing
	frameClose                      // the Conn has ended, so do not wait for another Wire
)

const maxHeader = 9

func (k frameKind) headerSize() int {
	switch k {
	case frameSync, frameAck:
		return maxHeader
	case frameData:
		return 5
	}
	return 1
}

// frame is any but frameData. Its kind is 0 if there is none.
type frame struct {
	kind  frameKind
	count uint64
}

type frameSet uint16

func (s *frameSet) add(k frameKind) { *s |= 1 << k }

func (s *frameSet) take(k frameKind) bool {
	had := *s&(1<<k) != 0
	*s &^= 1 << k
	return had
}

// frameReader keeps its place in a frame that has arrived in part.
type frameReader struct {
	wire   Wire
	header [maxHeader]byte
	filled int
	data   uint32 // bytes of a frameData still to come
}

// read fills p with data until nothing more has arrived, or another kind of frame comes.
func (r *frameReader) read(p []byte) (filled int, _ frame, _ error) {
	for {
		if r.data > 0 {
			if len(p) == 0 {
				return 0, frame{kind: frameData}, nil
			}
			if filled == len(p) {
				return filled, frame{}, nil
			}
			n, err := r.wire.Read(p[filled : filled+int(min(uint32(min(len(p)-filled, maxFrame)), r.data))])
			filled, r.data = filled+n, r.data-uint32(n)
			if n == 0 || err != nil {
				return filled, frame{}, err
			}
			continue
		}
		for r.filled == 0 || r.filled < frameKind(r.header[0]).headerSize() {
			size := 1
			if r.filled > 0 {
				size = frameKind(r.header[0]).headerSize()
			}
			n, err := r.wire.Read(r.header[r.filled:size])
			if r.filled += n; n == 0 {
				return filled, frame{}, err
			}
		}
		r.filled = 0
		switch kind := frameKind(r.header[0]); {
		case kind == frameData:
			r.data = binary.BigEndian.Uint32(r.header[1:])
		case kind < frameSync || kind > frameClose:
			return filled, frame{}, fmt.Errorf("%w: a frame of kind %d", ErrProtocol, kind)
		default:
			return filled, frame{kind, binary.BigEndian.Uint64(r.header[1:])}, nil
		}
	}
}
