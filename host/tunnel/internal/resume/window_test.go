package resume

import (
	"testing"
	"time"
)

// model is senders without end behind one queue without limit, in simulated time.
type model struct {
	roundTrip   time.Duration
	rate        float64 // bytes a second
	now, freeAt time.Duration
	senders     []*sender
	answers     []answer
	path        Path
}

type sender struct {
	window
	sent, acked uint64
}

type answer struct {
	to     *sender
	offset uint64
	at     time.Duration
}

func (*model) Lossy() bool { return false }

// run returns the share of the link that was used, and the longest wait in its queue.
func (m *model) run(span time.Duration) (used float64, longest time.Duration) {
	var delivered uint64
	for end := m.now + span; m.now < end; {
		for _, s := range m.senders {
			for !s.full(s.acked, s.sent, 0, m.now) {
				n := s.frame(s.chunk(), m.now)
				s.sent += uint64(n)
				m.freeAt = max(m.freeAt, m.now) + time.Duration(float64(n)/m.rate*float64(time.Second))
				if longest = max(longest, m.freeAt-m.now); s.askDue(s.sent) {
					m.ask(s)
				}
			}
			if s.waited = true; s.mustAsk(s.sent) {
				m.ask(s)
			}
		}
		next := m.answers[0]
		m.answers, m.now = m.answers[1:], max(m.now, next.at)
		delivered += next.offset - next.to.acked
		next.to.acked = next.offset
		next.to.acknowledged(next.offset, m, m.now)
	}
	return float64(delivered) / span.Seconds() / m.rate, longest
}

func (m *model) ask(s *sender) {
	s.asking(s.acked, s.sent, m.now)
	m.answers = append(m.answers, answer{s, s.sent, max(m.freeAt, m.now) + m.roundTrip})
}

func (m *model) addSender() {
	m.senders = append(m.senders, &sender{window: window{path: &m.path, size: initialWindow, most: laneWindow}})
}

func TestWindowKeepsALinkBusyAndItsQueueShortAsTheLinkChanges(t *testing.T) {
	const kbit, mbit, ms = 1000 / 8, 1000_000 / 8, time.Millisecond
	for _, senders := range []int{1, 4} {
		m := &model{}
		for _, link := range []struct {
			rate                 float64
			roundTrip, mostQueue time.Duration
		}{
			{20 * mbit, 40 * ms, 100 * ms},
			{256 * kbit, 40 * ms, 500 * ms},
			{4 * mbit, 40 * ms, 100 * ms},
			{10 * mbit, 600 * ms, 1200 * ms},
			{1000 * mbit, 50 * ms, 100 * ms},
			{1000 * mbit, ms, 30 * ms},
		} {
			m.rate, m.roundTrip = link.rate, link.roundTrip
			for len(m.senders) < senders {
				m.addSender()
				m.run(time.Second)
			}
			m.run(4 * epochLength)
			used, longest := m.run(10 * epochLength)
			if t.Logf("%d senders, %+v: %.2f of the link, and a queue of up to %v", senders, link, used, longest); used < 0.8 || longest > link.mostQueue*time.Duration(senders) {
				t.Fail()
			}
		}
	}
}

func TestWindowSoonFollowsARoundTripThatHasGrown(t *testing.T) {
	for name, idle := range map[string]time.Duration{"during a download": 0, "between two": time.Second} {
		m := &model{rate: 10e6, roundTrip: time.Millisecond}
		m.addSender()
		m.run(2 * time.Second)
		if m.roundTrip = 50 * time.Millisecond; idle > 0 {
			m.senders, m.answers, m.now = nil, nil, m.now+idle
			m.addSender()
		}
		m.run(2*time.Second - 2*idle + 300*time.Millisecond)
		if used, _ := m.run(time.Second); used < 0.8 {
			t.Errorf("%s: %.2f of the link is used", name, used)
		}
	}
}

func TestBusySenderPausesToMeasureUnlessItsLinkIsLossy(t *testing.T) {
	for _, lossy := range []bool{false, true} {
		w := newWindow(Lane, &Path{})
		if w.period = epochLength; lossy {
			w.lossyUntil = epochLength + lossPeriod
		}
		w.full(0, initialWindow-1000, 0, epochLength)
		if paused := w.full(0, initialWindow-500, 0, epochLength); paused == lossy {
			t.Errorf("lossy: %t, paused: %t", lossy, paused)
		}
	}
}

func TestSenderOnAShortLinkAsksOftenOnlyWhileItsReaderIsSlow(t *testing.T) {
	w := window{path: &Path{}, size: laneWindow, most: laneWindow, near: true}
	var count uint64
	for second, megabytes := range []uint64{600, 20, 100, 20} {
		count += megabytes * 1e6
		w.acknowledged(count, &model{}, time.Duration(second+1)*time.Second)
		if asks := w.askDue(maxFrame); asks != (megabytes == 20) {
			t.Errorf("at %d MB/s, it asks after one frame: %t", megabytes, asks)
		}
	}
}
