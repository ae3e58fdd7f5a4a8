package tunnel

import (
	"bytes"
	"errors"
	"io"
	"log/slog"
	"net"
	"os/exec"
	"strings"
	"testing"
	"testing/iotest"

	"github.com/postern-project/postern/host/socket"
)

// script is a carrier that plays frames, and drops what is written to it.
type script struct{ io.Reader }

func (script) Write(p []byte) (int, error) { return len(p), nil }
func (script) Close() error                { return nil }

// idleSession is the server's end of a session that has no network under it.
func idleSession(t testing.TB, s *Server, node string) *serverSession {
	near, far := net.Pipe()
	t.Cleanup(func() { far.Close() })
	session := &serverSession{server: s, node: node}
	session.link = &link{limits: &s.limits, role: session, outbox: &outbox{Socket: socket.New(near)}, streams: map[*Stream]struct{}{}}
	return session
}

func quietServer() *Server { return NewServer("one", nil, slog.New(slog.DiscardHandler)) }

func frame(kind frameKind, payload string) []byte {
	var out bytes.Buffer
	_ = writeFrame(&out, kind, []byte(payload))
	return out.Bytes()
}

// play gives the server's end of a stream all that an agent sent.
func play(t testing.TB, frames []byte) *Stream {
	s := newStream(idleSession(t, quietServer(), "edge").link)
	s.carry(script{bytes.NewReader(frames)})
	s.pump()
	return s
}

var breaches = map[string][]byte{
	"data beyond its credit":  bytes.Repeat(frame(frameData, strings.Repeat("x", 1<<10)), initialWindow>>10+1),
	"data after its end":      append(frame(frameFIN, ""), frame(frameData, "x")...),
	"an oversized frame":      {byte(frameData), 0xff, 0xff},
	"a short credit":          frame(frameCredit, "x"),
	"a move without a lane":   frame(frameMoved, ""),
	"a lane that it asks for": frame(frameMove, "ticket"),
	"a stay out of turn":      frame(frameStay, ""),
	"a second result":         frame(frameResult, "\x00"),
}

func TestAgentThatBreaksTheProtocolLosesItsSession(t *testing.T) {
	for name, frames := range breaches {
		if cause := play(t, frames).link.ended(); !errors.Is(cause, errProtocol) {
			t.Errorf("%s: the session's end is %v", name, cause)
		}
	}
}

func TestFramesOfALaterVersionAreSkipped(t *testing.T) {
	s := play(t, bytes.Join([][]byte{frame(frameData, "a"), frame(200, "news"), frame(frameData, "b"), frame(frameFIN, "")}, nil))
	if got, err := io.ReadAll(s); string(got) != "ab" || err != nil || s.link.ended() != nil {
		t.Errorf("read %q, %v; the session's end is %v", got, err, s.link.ended())
	}
}

func TestACloseThatArrivesAsAnErrorLosesNothing(t *testing.T) {
	s := newStream(idleSession(t, quietServer(), "edge").link)
	s.carry(script{io.MultiReader(bytes.NewReader(frame(frameData, "last words")), iotest.ErrReader(errors.New("connection not found")))})
	s.pump()
	if got, err := io.ReadAll(s); string(got) != "last words" || !errors.Is(err, errPeerGone) {
		t.Errorf("read %q, %v", got, err)
	}
}

func FuzzFrames(f *testing.F) {
	for _, frames := range breaches {
		f.Add(frames)
	}
	f.Fuzz(func(t *testing.T, frames []byte) {
		s := play(t, frames)
		if got, _ := io.ReadAll(s); len(got) > min(len(frames), initialWindow) {
			t.Errorf("%d bytes were buffered from %d", len(got), len(frames))
		}
		s.Close()
		if grown := s.link.grown.Load(); grown != 0 {
			t.Errorf("%d bytes of window were not given back", grown)
		}
	})
}

func FuzzHandshake(f *testing.F) {
	f.Add(encodeHeader(welcome{Server: "one", Generation: 1, Settings: Settings{Mode: "pod", Servers: []ServerInfo{{ID: "one"}}}}))
	f.Fuzz(func(t *testing.T, header string) {
		first, err := decodeHeader[welcome](header)
		if err != nil {
			return
		}
		again, err := decodeHeader[welcome](encodeHeader(first))
		if err != nil || encodeHeader(again) != encodeHeader(first) {
			t.Errorf("%+v came back as %+v, %v", first, again, err)
		}
	})
}

func TestTicketWorksOnceForItsOwnNodeWhileItsStreamLives(t *testing.T) {
	server := quietServer()
	session := idleSession(t, server, "edge")
	first, second := newStream(session.link), newStream(session.link)
	ticket, stale := server.lanes.issue(session, first), server.lanes.issue(session, second)
	second.finish(false)
	for _, try := range []struct {
		ticket, node string
		attempt      uint64
		want         *Stream
	}{
		{ticket, "other", 0, nil}, {"", "edge", 0, nil}, {stale, "edge", 0, nil}, {ticket, "edge", 0, first}, {ticket, "edge", 0, nil},
		{ticket, "other", 3, nil}, {ticket, "edge", 2, first}, {ticket, "edge", 2, nil}, {ticket, "edge", 1, nil},
	} {
		if got := server.lanes.useTicket(try.ticket, try.node, try.attempt); got != try.want {
			t.Errorf("%+v got %p", try, got)
		}
	}
}

func TestOnlyItsOwnNodeResumesASessionAndEachRequestWorksOnce(t *testing.T) {
	server := quietServer()
	session := server.newSession("edge", hello{Resumable: &resumeOffer{}}, "")
	server.add(session)
	old := idleSession(t, server, "edge")
	old.instance = "old"
	server.add(old)
	for _, try := range []struct {
		node    string
		request resumeRequest
		want    *serverSession
		err     error
	}{
		{"other", resumeRequest{session.secret, 9}, nil, nil},
		{"edge", resumeRequest{"guessed", 9}, nil, nil},
		{"edge", resumeRequest{"", 9}, nil, nil},
		{"edge", resumeRequest{session.secret, 2}, session, nil},
		{"edge", resumeRequest{session.secret, 2}, nil, errReplayed},
		{"edge", resumeRequest{session.secret, 1}, nil, errReplayed},
		{"edge", resumeRequest{session.secret, 3}, session, nil},
	} {
		got, err := server.claim(try.node, hello{Resumable: &resumeOffer{Sessions: map[string]resumeRequest{"one": try.request}}})
		if got != try.want || !errors.Is(err, try.err) {
			t.Errorf("%+v got %p, %v", try, got, err)
		}
	}
}

func TestNodeKeepsOnlyItsNewestFewSessions(t *testing.T) {
	server := quietServer()
	var sessions []*serverSession
	for i := range server.limits.sessionsPerNode + 1 {
		session := idleSession(t, server, "edge")
		session.instance = string(rune('a' + i))
		server.add(session)
		sessions = append(sessions, session)
	}
	if !errors.Is(sessions[0].link.ended(), errReplaced) || sessions[1].link.ended() != nil {
		t.Errorf("the oldest ended with %v, the next with %v", sessions[0].link.ended(), sessions[1].link.ended())
	}
}

func TestOutboxNeverWaitsKeepsOrderAndIsBounded(t *testing.T) {
	near, far := net.Pipe()
	defer far.Close()
	o := &outbox{Socket: socket.New(near)}
	var want []byte
	for i := 0; o.full() == nil; i++ {
		chunk := bytes.Repeat([]byte{byte(i)}, 1000)
		want = append(want, chunk...)
		if _, err := o.Write(chunk); err != nil {
			t.Fatal(err)
		}
	}
	full, got := o.full(), make([]byte, len(want))
	if _, err := io.ReadFull(far, got); err != nil || !bytes.Equal(got, want) {
		t.Fatalf("the bytes differ, %v", err)
	}
	<-full
	if _, err := o.Write(make([]byte, outboxLimit+1)); !errors.Is(err, errNotReading) {
		t.Errorf("past the limit: %v", err)
	}
}

func TestPausesStayWithinTheirBounds(t *testing.T) {
	pauses := newBackOff(shortestPause, longestPause, 1.5)
	for try := range 1000 {
		got := pauses.NextBackOff()
		if got < shortestPause/2 || got > longestPause || try == 0 && got > shortestPause || try > 10 && got < longestPause/2 {
			t.Fatalf("pause %d is %v", try, got)
		}
	}
}

// The tunnel must serve any caller, and an idle agent must not pay for what it does not use.
func TestTunnelKnowsNothingOfKubernetesOrPolicies(t *testing.T) {
	out, err := exec.Command("go", "list", "-deps", ".").Output()
	if err != nil || !bytes.Contains(out, []byte("remotedialer")) {
		t.Fatalf("go list: %v, %s", err, out)
	}
	for _, forbidden := range []string{"k8s.io/", "wazero", "go.etcd.io/", "postern/sdk"} {
		if bytes.Contains(out, []byte(forbidden)) {
			t.Errorf("the tunnel depends on %s", forbidden)
		}
	}
}
