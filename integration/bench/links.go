//go:build linux

package main

import (
	"bytes"
	"crypto/rand"
	"fmt"
	"io"
	"math"
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/postern-project/postern/integration/lab"
	"github.com/postern-project/postern/integration/traffic"
)

const (
	linkRoundTrip = 40 * time.Millisecond
	kbit, mbit    = 1000, 1000_000
	// recovery is how long a stream may take to carry bytes again once its link is back.
	recovery = 40 * time.Second
	// callTimeout is a webhook's default.
	callTimeout = 10 * time.Second
)

// A badLink is one trial, which yields a value for each of its rows.
type badLink struct {
	title    string
	rows     []linkRow
	link     lab.Link
	cubic    bool
	balanced bool
	repeats  int // further trials, where chance plays a part
	run      func(lab.T, *site) []float64
}

// A linkRow is a figure of which more is better. Postern must match the better peer, or else reach least if that is set.
type linkRow struct {
	title string
	least float64
}

var survivors = linkRow{title: "streams whole, of 2", least: 2}

func badLinks() []badLink {
	usual := lab.Link{RoundTrip: linkRoundTrip, Uplink: 4 * mbit, Queue: 64_000}
	outage := func(length time.Duration) badLink {
		return badLink{title: fmt.Sprintf("Outage of %.0f s", length.Seconds()), rows: []linkRow{survivors}, link: usual,
			run: func(t lab.T, s *site) []float64 {
				return []float64{s.survivors(t, func(*traffic.Download) {
					heal := s.Partition(t, s.center)
					time.Sleep(length)
					heal()
				})}
			}}
	}
	loss := func(percent float64, trials int) badLink {
		lossy := usual
		lossy.Loss = percent / 100
		return badLink{title: fmt.Sprintf("%.0f%% loss", percent), link: usual, repeats: trials - 1,
			rows: []linkRow{survivors, {title: "download, % of the link"}},
			run: func(t lab.T, s *site) []float64 {
				var share float64
				whole := s.survivors(t, func(d *traffic.Download) {
					s.Shape(t, lossy)
					share = shareOfLink(d, lossy, func() { time.Sleep(40 * time.Second) })
				})
				return []float64{whole, share}
			}}
	}
	deep := lab.Link{RoundTrip: linkRoundTrip, Uplink: 4 * mbit, Queue: 3_000_000}
	return []badLink{
		outage(7 * time.Second), outage(45 * time.Second),
		{title: "New NAT address", rows: []linkRow{survivors}, link: usual, run: func(t lab.T, s *site) []float64 {
			return []float64{s.survivors(t, func(*traffic.Download) { s.TranslateTo(t, s.outside(1)) })}
		}},
		loss(2, 4), loss(10, 6),
		{title: "From 20 Mbit/s to 256 kbit/s, CUBIC", cubic: true, link: lab.Link{RoundTrip: linkRoundTrip, Uplink: 20 * mbit, Queue: 256_000},
			rows: []linkRow{survivors, {title: "small calls done, of 99"}},
			run: func(t lab.T, s *site) []float64 {
				var done float64
				whole := s.survivors(t, func(*traffic.Download) {
					s.Shape(t, lab.Link{RoundTrip: linkRoundTrip, Uplink: 256 * kbit, Queue: 256_000})
					done = s.calls(t, 99, 300*time.Millisecond, time.Minute)
				})
				return []float64{whole, done}
			}},
		{title: "3 MB queue", link: deep,
			rows: []linkRow{survivors, {title: "small calls done in 10 s, of 28", least: 28}, {title: "download, % of the link", least: 50}},
			run: func(t lab.T, s *site) []float64 {
				var done, share float64
				whole := s.survivors(t, func(d *traffic.Download) {
					share = shareOfLink(d, deep, func() { done = s.calls(t, 28, 330*time.Millisecond, 10*time.Second) })
				})
				return []float64{whole, done, share}
			}},
		{title: "Balancer that cuts after 20 s", balanced: true, rows: []linkRow{survivors}, run: quietStreams},
	}
}

// survivors counts how many of a small stream and a download are whole and moving after the fault.
func (s *site) survivors(t lab.T, fault func(*traffic.Download)) (whole float64) {
	small, err := s.Open(traffic.Echo)
	must(t, err)
	defer small.Close()
	download, err := s.Download()
	must(t, err)
	defer download.Close()
	time.Sleep(5 * time.Second)

	var over atomic.Bool
	pinged := make(chan error, 1)
	go func() {
		var err error
		for last := false; err == nil && !last; time.Sleep(200 * time.Millisecond) {
			last, err = over.Load(), traffic.Ping(small, []byte(rand.Text()))
		}
		pinged <- err
	}()
	fault(download)
	over.Store(true)
	end := time.Now().Add(recovery)
	_ = small.SetDeadline(end)
	if <-pinged == nil {
		whole++
	}
	// This is more than the link has on its way, so the bytes did cross it after the fault.
	before, err := download.Received()
	for ; err == nil && time.Now().Before(end.Add(recovery/4)); time.Sleep(100 * time.Millisecond) {
		var received int64
		if received, err = download.Received(); received > before+100_000 {
			return whole + 1
		}
	}
	return whole
}

func shareOfLink(d *traffic.Download, link lab.Link, during func()) float64 {
	began := time.Now()
	before, _ := d.Received()
	during()
	after, _ := d.Received()
	return 100 * float64(after-before) * 8 / time.Since(began).Seconds() / float64(link.Uplink)
}

// calls starts n connections at a steady pace, and counts those whose byte is echoed within callTimeout and within span of the first.
func (s *site) calls(t lab.T, n int, pace, span time.Duration) float64 {
	var done atomic.Int32
	var all sync.WaitGroup
	end, tick := time.Now().Add(span), time.Tick(pace)
	took := make([]float64, n)
	for i := range n {
		all.Go(func() {
			began := time.Now()
			c, err := s.Ask()
			if err != nil {
				return
			}
			defer c.Close()
			_ = c.SetDeadline(time.Now().Add(min(callTimeout, time.Until(end))))
			if traffic.Answer(c) == nil && traffic.Ping(c, []byte{byte(traffic.Echo)}) == nil {
				done.Add(1)
				took[i] = time.Since(began).Seconds()
			}
		})
		<-tick
	}
	all.Wait()
	t.Logf("%s's calls, in seconds, 0 if failed: %.1f", names[s.number%contenders], took)
	return float64(done.Load())
}

// quietStreams leaves two streams unused for longer than the balancer allows. One has carried bulk before.
func quietStreams(t lab.T, s *site) []float64 {
	var streams []net.Conn
	for _, size := range []int{1, 4 << 20} {
		c, err := s.Open(traffic.Echo)
		must(t, err)
		defer c.Close()
		sent, got := bytes.Repeat([]byte{'x'}, size), make([]byte, size)
		go func() { _, _ = c.Write(sent) }()
		_, err = io.ReadFull(c, got)
		must(t, err)
		streams = append(streams, c)
	}
	time.Sleep(balancerIdleLimit + 10*time.Second)
	return []float64{float64(len(slices.DeleteFunc(streams, func(c net.Conn) bool {
		_ = c.SetDeadline(time.Now().Add(callTimeout))
		return traffic.Ping(c, []byte(rand.Text())) != nil
	})))}
}

// compareBadLinks runs every trial for every contender at once, each on a host of its own: slow links need little processor time.
func compareBadLinks(t lab.T, o options) []table {
	all := o.only.MatchString("links")
	if !all && !o.only.MatchString("loss") {
		return nil
	}
	trials, fleet := slices.DeleteFunc(badLinks(), func(l badLink) bool { return !all && l.repeats == 0 }), newFleet(t)
	defer fleet.powerOff()
	sites := make([][contenders][]*site, len(trials))
	for i, trial := range trials {
		for n := range (1 + trial.repeats) * contenders {
			sites[i][n%contenders] = append(sites[i][n%contenders], fleet.addSite(t, n%contenders, trial))
		}
	}
	for _, s := range fleet.sites {
		lab.Eventually(t, "the tunnel of "+s.Name, s.Try)
	}
	values := make([][]float64, len(fleet.sites))
	var running sync.WaitGroup
	for i, trial := range trials {
		for _, s := range slices.Concat(sites[i][:]...) {
			running.Go(func() { values[s.number] = trial.run(t, s) })
		}
	}
	if running.Wait(); t.Failed() || t.Context().Err() != nil {
		return nil
	}

	result := table{name: "links", complete: all, rows: [][]string{slices.Concat([]string{"Link: figure"}, names[:], []string{"Target"})}}
	for i, trial := range trials {
		for j, row := range trial.rows {
			title := trial.title + ": " + row.title
			cells := []string{title}
			var of [contenders]float64
			for who := range contenders {
				var samples []float64
				for _, s := range sites[i][who] {
					samples = append(samples, values[s.number][j])
				}
				value, text := row.sumUp(samples)
				of[who], cells = value, append(cells, text)
			}
			goal, least := "the better peer's", max(of[konnectivity], of[remotedialer])
			if row.least > 0 {
				goal, least = fmt.Sprint("at least ", row.least), row.least
			}
			result.rows = append(result.rows, append(cells, result.judge(title, goal, of[postern] >= least)))
		}
	}
	return []table{result}
}

// sumUp takes the worst of the trials for a row with a fixed target, and else their mean, to a tenth.
func (r linkRow) sumUp(samples []float64) (value float64, text string) {
	worst := slices.Min(samples)
	if r.least > 0 || len(samples) == 1 {
		return worst, fmt.Sprintf("%.0f", worst)
	}
	for _, sample := range samples {
		value += sample
	}
	value = math.Round(10*value/float64(len(samples))) / 10
	return value, fmt.Sprintf("%.1f (%.0f–%.0f)", value, worst, slices.Max(samples))
}
