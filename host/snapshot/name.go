package snapshot

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"
)

const zipSuffix = ".zip"

// File is one stored snapshot.
type File struct {
	Name     string    `json:"name"`
	Location string    `json:"location"` // file:// or s3://
	Size     int64     `json:"size"`
	Created  time.Time `json:"created"`
}

// series is what the names of one server's snapshots of one kind have in common.
func (s Settings) series() string { return s.EtcdSnapshotName + "-" + s.Node }

func fileName(series string, created time.Time) string {
	return fmt.Sprintf("%s-%d", series, created.Unix())
}

// parseName splits SERIES-SECONDS[.zip]. Whatever it refuses is not ours, and is neither listed nor deleted.
func parseName(name string) (series string, created time.Time, ok bool) {
	series, digits, _ := strings.CutLast(strings.TrimSuffix(name, zipSuffix), "-")
	seconds, err := strconv.ParseUint(digits, 10, 35)
	if err != nil || strconv.FormatUint(seconds, 10) != digits || !strings.Contains(series, "-") ||
		strings.HasPrefix(name, ".") || strings.ContainsAny(name, "/\x00") {
		return "", time.Time{}, false
	}
	return series, time.Unix(int64(seconds), 0).UTC(), true
}

func oldestFirst(a, b File) int {
	return cmp.Or(a.Created.Compare(b.Created), cmp.Compare(a.Name, b.Name), cmp.Compare(a.Location, b.Location))
}

// inSeries returns the files of one series, oldest first. The match is exact: node "a" does not own those of "a-1".
func inSeries(files []File, series string) []File {
	files = slices.DeleteFunc(slices.Clone(files), func(f File) bool {
		have, _, _ := parseName(f.Name)
		return have != series
	})
	slices.SortFunc(files, oldestFirst)
	return files
}

// surplus returns what must go from a series so that keep remain. The file named
// fresh counts as the newest, even if the clock has been set back.
func surplus(series []File, keep int, fresh string) []File {
	if keep <= 0 || len(series) <= keep {
		return nil
	}
	others := slices.DeleteFunc(slices.Clone(series), func(f File) bool { return f.Name == fresh })
	return others[:len(series)-keep]
}
