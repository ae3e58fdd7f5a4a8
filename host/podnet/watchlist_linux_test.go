package podnet

import (
	"fmt"
	"slices"
	"testing"
	"time"
)

func TestWatchingCostsAnEchoAMinuteAndStillNoticesEachChange(t *testing.T) {
	var list watchList
	var names []string
	for i := range 40 {
		names = append(names, fmt.Sprint("n", i))
	}
	now, down := time.Unix(1e9, 0), "n7"
	run := func(d time.Duration) (echoes int) {
		for end := now.Add(d); now.Before(end); now = now.Add(watchEvery) {
			for _, name := range list.next(names, now) {
				list.note(name, name != down, now)
				echoes++
			}
		}
		if got := list.unreachable(); !slices.Equal(got, []string{down}) {
			t.Fatalf("%s is down, and %v count as unreachable", down, got)
		}
		return echoes
	}
	run(5 * watchEvery)
	run(time.Hour)
	if echoes := run(time.Hour); echoes > 60 {
		t.Errorf("an hour took %d echoes", echoes)
	}
	down = "n20"
	run(42 * time.Minute)
}
