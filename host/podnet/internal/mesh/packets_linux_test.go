package mesh

import (
	"bytes"
	"math/rand/v2"
	"net"
	"net/netip"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"golang.zx2c4.com/wireguard/tun"
)

// recorder stands in for the kernel's end of the link.
type recorder struct {
	tun.Device
	written []netip.Addr
}

func (r *recorder) Write(buffers [][]byte, offset int) (int, error) {
	for _, buffer := range buffers {
		_, destination := addresses(buffer[offset:])
		r.written = append(r.written, destination)
	}
	return len(buffers), nil
}

func TestAPeerReachesThisNodesPodsAndNothingElse(t *testing.T) {
	kernel := &recorder{}
	m := &Mesh{inbound: newWindow(), options: Options{PodCIDRs: []netip.Prefix{netip.MustParsePrefix("10.42.1.0/24")}}}
	m.directory.Store(&directory{})
	var packets [][]byte
	for _, to := range []string{"192.168.1.1", "10.42.1.7", "10.42.2.7", "127.0.0.1"} {
		packets = append(packets, slices.Concat([]byte{0x45, 15: 0}, netip.MustParseAddr(to).AsSlice()))
	}
	if _, err := (&link{Device: kernel, mesh: m}).Write(packets, 0); err != nil || len(kernel.written) != 1 || kernel.written[0].String() != "10.42.1.7" {
		t.Errorf("packets went to %v (%v)", kernel.written, err)
	}
}

func TestAFullWindowWaitsForPacketsButNotForDroppedOnes(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w, began := newWindow(), time.Now()
		w.enter(windowSize + 99)
		go func() {
			for range 100 {
				time.Sleep(stallCheck * 2)
				w.leave(1)
			}
		}()
		if w.wait(); time.Since(began) != 200*stallCheck {
			t.Errorf("it waited %v for a slow reader", time.Since(began))
		}
		w.enter(1)
		if w.wait(); w.inside.Load() != 0 {
			t.Errorf("%d dropped packets are still counted", w.inside.Load())
		}
	})
}

func TestPacketsOfAnySizesCrossTheSocketWhole(t *testing.T) {
	s, err := listen(0)
	if err != nil {
		t.Fatal(err)
	}
	defer s.conn.Close()
	to := netip.AddrPortFrom(netip.MustParseAddr("127.0.0.1"), uint16(s.conn.LocalAddr().(*net.UDPAddr).Port))
	_ = s.conn.SetReadDeadline(time.Now().Add(time.Minute))
	random := rand.New(rand.NewPCG(1, 2))
	for range 200 {
		var sent, got [][]byte
		for i := range 1 + random.IntN(batchSize) {
			size := []int{1452, 1452, 1452, 1452, 1452, 726, 32}[random.IntN(7)]
			sent = append(sent, append(make([]byte, 0, 1<<16), bytes.Repeat([]byte{byte(i)}, size)...))
		}
		for s.send(to, sent...); len(got) < len(sent); {
			if err := s.read(func(_ netip.AddrPort, packet []byte) { got = append(got, slices.Clone(packet)) }); err != nil {
				t.Fatal(err)
			}
		}
		// Packets may overtake each other when the sender changes processor.
		if slices.SortFunc(got, bytes.Compare); !slices.EqualFunc(got, sent, bytes.Equal) {
			t.Fatalf("%d packets became %d, or changed", len(sent), len(got))
		}
	}
}
