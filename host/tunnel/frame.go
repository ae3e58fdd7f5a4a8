package tunnel

import (
	"encoding/binary"
	"fmt"
	"io"

	"github.com/postern-project/postern/host/socket"
	"github.com/postern-project/postern/host/tunnel/internal/resume"
)

// A frame is a kind, a 16-bit big-endian length and that many bytes. A
// receiver skips kinds that it does not know, so later versions can add some.
type frameKind byte

const (
	frameResult frameKind = iota + 1 // agent, first: a resultCode, then words
	frameData                        // counts against the sender's credit
	frameCredit                      // 32 bits: so many more bytes may be sent
	frameFIN                         // no more data; a carrier that ends without it was cut
	frameMove                        // server: open a lane with this ticket
	frameMoved                       // the sender's further data, and its end, come on the lane
	frameStay                        // agent: no lane could be opened; words
	frameAbort                       // the sender has given up: drop what is undelivered
)

type resultCode byte

const (
	resultOK resultCode = iota
	resultRefused
	resultFailed
	resultTimeout
	resultLimit
	resultClosing // nothing was dialled, as the agent is about to exit
)

const (
	frameHeader = 3
	// maxMessage bounds a websocket message: a frame and remotedialer's header, in two TLS records.
	maxMessage = 32<<10 - 16
	maxPayload = maxMessage - 112
)

var (
	errProtocol  = resume.ErrProtocol
	frameBuffers = socket.NewPool(frameHeader + maxPayload)
)

// writeFrame makes one Write, hence one message. payload is at most maxPayload bytes.
func writeFrame(w io.Writer, kind frameKind, payload []byte) error {
	buf := frameBuffers.Get()
	defer buf.Release()
	frame := binary.BigEndian.AppendUint16(append(buf.Bytes[:0], byte(kind)), uint16(len(payload)))
	_, err := w.Write(append(frame, payload...))
	return err
}

// frameReader holds no buffer while it waits.
type frameReader struct {
	from   io.Reader
	header [frameHeader]byte
}

// next returns a frame whose payload the caller releases.
func (r *frameReader) next() (frameKind, *socket.Buffer, error) {
	if _, err := io.ReadFull(r.from, r.header[:]); err != nil {
		return 0, nil, err
	}
	length := int(binary.BigEndian.Uint16(r.header[1:]))
	if length > maxPayload {
		return 0, nil, fmt.Errorf("%w: a frame of %d bytes", errProtocol, length)
	}
	payload := frameBuffers.Get()
	payload.Bytes = payload.Bytes[:length]
	if _, err := io.ReadFull(r.from, payload.Bytes); err != nil {
		payload.Release()
		return 0, nil, err
	}
	return frameKind(r.header[0]), payload, nil
}
