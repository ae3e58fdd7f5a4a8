package traffic

import (
	"fmt"
	"strconv"
	"strings"
)

// Sample finds one series, such as `go_goroutines` or `name{label="value"}`, on a page of Prometheus metrics.
func Sample(page, series string) (float64, error) {
	for line := range strings.Lines(page) {
		if value, ok := strings.CutPrefix(line, series+" "); ok {
			return strconv.ParseFloat(strings.TrimSpace(value), 64)
		}
	}
	return 0, fmt.Errorf("the metrics have no %s", series)
}
