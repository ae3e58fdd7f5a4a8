package tunnel

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"strings"
	"sync"
	"time"

	"github.com/postern-project/postern/host/internal/stack"
	"github.com/postern-project/postern/host/plaintext"
	"github.com/postern-project/postern/host/socket"
)

// agentDialTimeout is a backstop: the server normally gives up sooner, which cancels the dial.
const agentDialTimeout = 30 * time.Second

// accept is remotedialer's dialer. It dials nothing yet: the stream has to exist first, to carry the result.
func (as *agentSession) accept(_ context.Context, network, address string) (net.Conn, error) {
	if network == networkSettings {
		return &carrierAdapter{read: as.readSettings}, nil
	}
	s := newStream(as.link)
	ctx, cancel := context.WithTimeout(context.Background(), agentDialTimeout)
	return &carrierAdapter{
		start: s.carry,
		read: func(io.Reader) {
			stack.Grow()
			s.pump()
			cancel()
		},
		write: func() {
			defer cancel()
			as.serveStream(ctx, s, network, address)
		},
	}, nil
}

func (as *agentSession) readSettings(carrier io.Reader) {
	var news welcome
	if err := json.NewDecoder(io.LimitReader(carrier, maxSettingsBytes)).Decode(&news); err != nil {
		// The next handshake brings the settings anew.
		as.link.end(fmt.Errorf("reading the server's settings: %w", err))
		return
	}
	as.client.apply(as, news)
}

func (as *agentSession) serveStream(ctx context.Context, s *Stream, network, address string) {
	stack.Grow()
	conn, code, detail := as.dial(ctx, s, network, address)
	s.sendControl(frameResult, append([]byte{byte(code)}, plaintext.Line(detail, maxDetail)...))
	if code != resultOK {
		s.finish(false)
		return
	}
	(&splice{sock: socket.New(conn), stream: s}).run()
}

func (as *agentSession) dial(ctx context.Context, s *Stream, network, address string) (net.Conn, resultCode, string) {
	if network != networkTCP && network != networkKubelet {
		return nil, resultRefused, "it does not dial the network " + network
	}
	as.admitMu.RLock()
	closing := as.closing
	admitted := !closing && as.link.admit(s)
	as.admitMu.RUnlock()
	switch {
	case closing:
		return nil, resultClosing, ""
	case !admitted:
		return nil, resultLimit, fmt.Sprintf("it carries %d streams, the most that it may for one server", as.link.limits.streams)
	}

	as.client.mu.Lock()
	mode := as.welcome.Settings.Mode
	as.client.mu.Unlock()
	conn, err := as.client.options.Dial(ctx, Target{Address: address, Kubelet: network == networkKubelet, Mode: mode})
	if err == nil {
		return conn, resultOK, ""
	}
	if errors.Is(err, ErrRefused) {
		return nil, resultRefused, strings.TrimPrefix(err.Error(), ErrRefused.Error()+": ")
	}
	if timeout, ok := errors.AsType[net.Error](err); ok && timeout.Timeout() {
		return nil, resultTimeout, err.Error()
	}
	return nil, resultFailed, err.Error()
}

// carrierAdapter is what accept gives remotedialer in place of a connection.
// remotedialer joins the two with an io.Copy each way, and io.Copy passes the
// carrier itself to ReadFrom and WriteTo. So a stream gets its carrier, and two
// goroutines, with no pipe or copy in between.
type carrierAdapter struct {
	net.Conn // nil: remotedialer uses only the methods below

	start func(carrier io.ReadWriteCloser)
	read  func(carrier io.Reader)
	write func()

	once     sync.Once
	finished sync.WaitGroup
}

func (t *carrierAdapter) begin(carrier io.ReadWriteCloser) {
	t.once.Do(func() {
		t.finished.Add(1)
		if t.start != nil {
			t.start(carrier)
		}
	})
}

func (t *carrierAdapter) ReadFrom(carrier io.Reader) (int64, error) {
	t.begin(carrier.(io.ReadWriteCloser))
	defer t.finished.Done()
	t.read(carrier)
	return 0, nil
}

// WriteTo outlasts ReadFrom, since remotedialer closes the carrier when either returns.
func (t *carrierAdapter) WriteTo(carrier io.Writer) (int64, error) {
	t.begin(carrier.(io.ReadWriteCloser))
	if t.write != nil {
		t.write()
	}
	t.finished.Wait()
	return 0, nil
}

func (t *carrierAdapter) Close() error { return nil }
