//go:build linux

package datastore

import (
	"encoding/binary"
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/postern-project/postern/integration/lab"
)

// A stepper runs the unmodified program from one log line to the next. Its
// standard error is a pipe that holds a single message and is always full, so
// the program stands still at each line until the test lets it go on.
type stepper struct {
	cmd  *exec.Cmd
	pipe *os.File
	done chan struct{}
	log  strings.Builder
}

func startStepper(t *testing.T, h *lab.Host, args []string) *stepper {
	t.Helper()
	var ends [2]int
	must(t, unix.Pipe2(ends[:], unix.O_DIRECT|unix.O_CLOEXEC))
	_, err := unix.FcntlInt(uintptr(ends[1]), unix.F_SETPIPE_SZ, os.Getpagesize())
	s := &stepper{cmd: exec.Command(args[0], args[1:]...), pipe: os.NewFile(uintptr(ends[0]), "log"), done: make(chan struct{})}
	stderr := os.NewFile(uintptr(ends[1]), "log")
	defer stderr.Close()
	_, fillErr := stderr.WriteString("\n")
	s.cmd.Stderr = stderr
	must(t, err, fillErr, h.StartCommand(s.cmd))
	go func() {
		_ = s.cmd.Wait() // the tests look at ProcessState
		close(s.done)
	}()
	t.Cleanup(func() {
		s.kill()
		_ = s.pipe.Close()
	})
	return s
}

// hold waits until the program stands at its next line. It returns false if it has ended instead.
func (s *stepper) hold(t *testing.T) bool {
	t.Helper()
	writing := fmt.Sprintf("%d 0x2 ", unix.SYS_WRITE)
	for deadline := time.Now().Add(lab.WaitLimit); time.Now().Before(deadline); {
		threads, _ := filepath.Glob(fmt.Sprintf("/proc/%d/task/*/syscall", s.cmd.Process.Pid))
		for _, thread := range threads {
			if call, _ := os.ReadFile(thread); strings.HasPrefix(string(call), writing) {
				return true
			}
		}
		select {
		case <-s.done:
			for s.release() {
			}
			return false
		case <-time.After(2 * time.Millisecond):
		}
	}
	t.Fatalf("the program neither logs nor ends:\n%s", &s.log)
	return false
}

// release reads the line that the pipe holds, which lets the one being written in.
func (s *stepper) release() bool {
	line := make([]byte, 1<<16)
	n, _ := s.pipe.Read(line)
	s.log.Write(line[:n])
	if n > 0 {
		// Until then, hold could take the write that is ending for the next one.
		_, _ = unix.Poll([]unix.PollFd{{Fd: int32(s.pipe.Fd()), Events: unix.POLLIN}}, -1)
	}
	return n > 0
}

func (s *stepper) kill() {
	_ = s.cmd.Process.Kill() // it may have ended
	<-s.done
}

// sockets returns the local address of each TCP socket of the program, and the remote one if it has any.
func (s *stepper) sockets(t *testing.T) (addresses []netip.AddrPort) {
	t.Helper()
	proc := fmt.Sprintf("/proc/%d/", s.cmd.Process.Pid)
	own := map[string]bool{}
	files, _ := filepath.Glob(proc + "fd/*")
	for _, file := range files {
		target, _ := os.Readlink(file)
		own[target] = true
	}
	for line := range strings.Lines(readFile(t, proc+"net/tcp") + readFile(t, proc+"net/tcp6")) {
		if fields := strings.Fields(line); own["socket:["+fields[9]+"]"] {
			addresses = append(addresses, procAddress(t, fields[1]))
			if remote := procAddress(t, fields[2]); remote.Port() != 0 {
				addresses = append(addresses, remote)
			}
		}
	}
	return addresses
}

// procAddress reads 0100007F:094B, whose address is in words of the machine's byte order.
func procAddress(t *testing.T, text string) netip.AddrPort {
	words, portText, _ := strings.Cut(text, ":")
	port, err := strconv.ParseUint(portText, 16, 16)
	must(t, err)
	var raw []byte
	for ; words != ""; words = words[8:] {
		word, err := strconv.ParseUint(words[:8], 16, 32)
		must(t, err)
		raw = binary.NativeEndian.AppendUint32(raw, uint32(word))
	}
	ip, _ := netip.AddrFromSlice(raw)
	return netip.AddrPortFrom(ip.Unmap(), uint16(port))
}

// resetInIsolation runs a reset to its end, and checks at every line of its debug log that nobody can reach its etcd, nor be reached by it.
func resetInIsolation(t *testing.T, s *lab.Server, peers []*lab.Server, args ...string) {
	t.Helper()
	run := startStepper(t, s.Host, resetArgs(s, with(args, "--debug")...))
	for ; run.hold(t); run.release() {
		for _, address := range run.sockets(t) {
			if !address.Addr().IsLoopback() {
				t.Fatalf("the reset has a socket at %s, beyond loopback", address)
			}
		}
		if connect(t, s.Host, "127.0.0.1:2379") == nil {
			t.Fatal("an API server could connect during the reset")
		}
	}
	log := run.log.String()
	if run.cmd.ProcessState.ExitCode() != 0 || !strings.Contains(log, resetDone) || !strings.Contains(log, "starting an etcd server") {
		t.Fatalf("the reset did not run etcd and finish:\n%s", log)
	}
	for _, peer := range peers {
		for line := range strings.Lines(log) {
			if strings.Contains(line, peer.Host.Address(2380)) {
				t.Fatalf("the reset knows %s as a peer: %s", peer.Host.Name, line)
			}
		}
	}
}
