package resume

import "time"

// TCP alone fills whatever queue a link has, and then everything else on that
// link waits behind it. So a sender keeps under way only
//
//	minWindow + rate × (gain × the empty link's round trip + slack)
//
// where rate is the best at which its bytes were acknowledged of late.
const (
	minWindow     = 8 << 10
	initialWindow = 128 << 10
	sessionWindow = 4 << 20 // the most, as is the next
	laneWindow    = 16 << 20
	urgentReserve = 32 << 10
	maxUnasked    = 2 << 20

	steadyGain = 1.5
	// growingGain keeps ahead of TCP's slow start.
	growingGain = 3
	// lossyGain allows for bytes that have left the link, but wait for a lost packet or a lost acknowledgement.
	lossyGain = 32
	slack     = 10 * time.Millisecond
	// longQueue is a delay at which the window shrinks even if it was not full.
	longQueue = 200 * time.Millisecond

	// ratePeriod is how long a rate is remembered, unless four round trips take longer.
	ratePeriod = 500 * time.Millisecond
	// lossPeriod is how long a loss is remembered, and a rate while it is.
	lossPeriod = 3 * time.Second
	probeSize  = 256
)

// window limits one Conn's unacknowledged bytes.
type window struct {
	path       *Path
	size, most int
	near       bool // the round trip is a small part of slack
	waited     bool // a writer has had to wait since the last question

	// perSlack is how many bytes were acknowledged in each slack, on average, up to counted.
	perSlack  int
	counted   uint64
	countedAt time.Duration

	questions []question // not yet answered, oldest first
	asked     uint64     // the offset of the last

	rates              [2]float64 // bytes a second: the best of this period and of the one before
	period, lossyUntil time.Duration
	peak               float64 // the best rate of this epoch

	epoch     int
	measuring bool   // the next question follows a probe on the empty link
	probes    int    // still to be written
	probed    uint64 // the offset after the last one, or at the start of the epoch
	drainTo   uint64 // nothing more is written until this is acknowledged
}

// A question is a frameAsk. Its answer tells how long the bytes then under way took.
type question struct {
	offset   uint64
	underWay int
	at       time.Duration
	rate     float64
	busy     bool // the sender had more, so a low rate is the link's doing
	probe    bool
}

func newWindow(role Role, path *Path) window {
	w := window{path: path, size: initialWindow, most: sessionWindow}
	if role == Lane {
		w.most = laneWindow
	}
	return w
}

// chunk is small enough for several to be under way.
func (w *window) chunk() int {
	if w.probes > 0 {
		return probeSize
	}
	return min(w.size/4, maxFrame)
}

func (w *window) full(acked, written uint64, reserve int, at time.Duration) bool {
	underWay := int(written - min(acked, written))
	if epoch := w.path.epochOf(at); epoch != w.epoch {
		// A lossy link is known to have no long queue, and would idle for a time-out at each lost probe.
		if w.epoch, w.peak = epoch, 0; underWay >= w.size/2 && at >= w.lossyUntil {
			w.probes, w.probed = 2, written
		}
		if at-w.period > epochLength {
			w.size = min(w.size, initialWindow)
		}
	}
	if w.probes > 0 && written > w.probed {
		w.probes, w.probed, w.drainTo = w.probes-1, written, written
		w.measuring = w.probes == 0
	}
	return underWay >= w.size+reserve || reserve == 0 && acked < w.drainTo
}

// frame says how many of the unsent bytes go into the next frame. Bulk that finds the link idle begins with a probe.
func (w *window) frame(unsent int, at time.Duration) int {
	if unsent > minWindow/2 && len(w.questions) == 0 && w.path.use(at) {
		w.epoch, w.peak, w.probes, w.measuring = w.path.epochOf(at), 0, 0, true
		return probeSize
	}
	return min(unsent, max(w.chunk(), blockSize))
}

func (w *window) askDue(sent uint64) bool {
	step := w.size / 4
	if w.near && step >= initialWindow {
		// The answer comes long before half is used. But a step is refilled in one burst, which delays other streams.
		step = min(2*step, max(w.perSlack, maxFrame))
	}
	return sent > w.asked && w.measuring || sent >= w.asked+uint64(min(step, maxUnasked))
}

// mustAsk reports whether a writer that waits would otherwise get no answer, or a late one.
func (w *window) mustAsk(written uint64) bool {
	return w.asked < written && (len(w.questions) == 0 || w.asked < w.drainTo)
}

func (w *window) asking(acked, sent uint64, at time.Duration) {
	underWay := int(sent - acked)
	w.questions = append(w.questions, question{sent, underWay, at, w.rate(), w.waited && underWay >= w.size/2, w.measuring})
	w.asked, w.waited, w.measuring = sent, false, false
}

// restart forgets the questions of an earlier Wire.
func (w *window) restart(count uint64) { w.questions, w.asked = nil, count }

func (w *window) rate() float64 { return max(w.rates[0], w.rates[1]) }

type lossReporter interface{ Lossy() bool }

func (w *window) acknowledged(count uint64, wire lossReporter, at time.Duration) {
	if since := at - w.countedAt; since >= 10*slack && count >= w.counted {
		w.perSlack, w.counted, w.countedAt = int((count-w.counted)/uint64(since/slack)), count, at
	}
	answered := 0
	for answered < len(w.questions) && w.questions[answered].offset <= count {
		answered++
	}
	for _, q := range w.questions[:answered] {
		w.learn(q, wire, at)
	}
	w.questions = w.questions[:copy(w.questions, w.questions[answered:])]
}

func (w *window) learn(q question, wire lossReporter, at time.Duration) {
	took := max(at-q.at, 1)
	empty, rate := w.path.answered(at, took, q.probe), float64(q.underWay)/took.Seconds()
	if w.near = empty < slack/4; took > empty+slack && wire.Lossy() {
		w.lossyUntil = at + lossPeriod
	}
	lossy, period := at < w.lossyUntil, max(ratePeriod, 4*empty)
	queued := !lossy && took > 4*empty+longQueue
	if q.probe || !q.busy && !queued && rate <= w.rate() {
		return
	}
	if lossy {
		period = max(period, lossPeriod)
	}
	if queued {
		w.rates, w.period = [2]float64{}, at
	} else if at-w.period > period {
		w.rates, w.period = [2]float64{0, w.rates[0]}, at
	}
	w.rates[0] = max(w.rates[0], rate)
	if w.peak = max(w.peak, w.rate()); !lossy && w.rate() < w.peak/2 && w.path.doubt(at) {
		w.peak = 0
	}
	gain := steadyGain
	switch {
	case lossy:
		gain = lossyGain
	case w.rate() > 1.25*q.rate:
		gain = growingGain
	}
	size := minWindow + int(min(w.rate()*(gain*empty.Seconds()+slack.Seconds()), float64(w.most)))
	if size > w.size {
		w.size = max(w.size, min(size, 4*q.underWay, w.most))
	} else if q.busy || queued {
		w.size = size
	}
}
