package egress

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"

	"github.com/postern-project/postern/host/plaintext"
)

const (
	maxHead     = 8 << 10
	established = "HTTP/1.1 200 OK\r\n\r\n"
	connectCure = "send CONNECT HOST:PORT HTTP/1.1 and a blank line"
)

// A head is a CONNECT request. Its headers mean nothing here: the API server's
// Host is always 127.0.0.1.
type head struct {
	target string
	proto  string
	early  []byte // what the client sent on, without waiting for the answer
}

// readHead returns io.EOF for a client that sent nothing, such as a probe.
func readHead(r io.Reader) (head, error) {
	buf := make([]byte, 0, 256)
	var h head
	for line := 0; ; {
		for {
			length := bytes.IndexByte(buf[line:], '\n')
			if length < 0 {
				break
			}
			text := bytes.TrimSuffix(buf[line:line+length], []byte("\r"))
			line += length + 1
			switch {
			case len(text) == 0 && h.proto != "":
				h.early = buf[line:]
				return h, nil
			case len(text) > 0 && h.proto == "":
				var f *Failure
				if h, f = parseRequestLine(string(text)); f != nil {
					return head{}, f
				}
			}
		}
		if len(buf) == maxHead {
			return h, fail(ReasonBadTarget, HopRequest, "the request is longer than %d bytes", maxHead).cure(connectCure)
		}
		buf = slices.Grow(buf, 1)
		n, err := r.Read(buf[len(buf):min(cap(buf), maxHead)])
		buf = buf[:len(buf)+n]
		switch {
		case n > 0 || err == nil:
		case errors.Is(err, os.ErrDeadlineExceeded):
			return h, fail(ReasonBadTarget, HopRequest, "no whole request came in time").cure(connectCure)
		case len(buf) == 0:
			return h, err
		default:
			return h, fail(ReasonBadTarget, HopRequest, "the request ends before its blank line").cure(connectCure)
		}
	}
}

func parseRequestLine(line string) (head, *Failure) {
	words := strings.Split(line, " ")
	if len(words) != 3 || words[0] != "CONNECT" || words[2] != "HTTP/1.1" && words[2] != "HTTP/1.0" {
		return head{}, fail(ReasonBadTarget, HopRequest, "%q is not a CONNECT request", plaintext.Line(line, 100)).cure(connectCure)
	}
	return head{target: words[1], proto: words[2]}, nil
}

// refusal is the whole response for f. The body repeats the status line for
// clients that show only a body.
func refusal(f *Failure) []byte {
	line := f.Error()
	return fmt.Appendf(nil, "HTTP/1.1 %s\r\nPostern-Reason: %s\r\nContent-Type: text/plain; charset=utf-8\r\nContent-Length: %d\r\nConnection: close\r\n\r\n%s\n",
		line, f.Reason, len(line)+1, line)
}
