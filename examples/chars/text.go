package main

import "strings"

// alphabetSize is the number of rows in the embedding: one for each byte, of which the text uses twenty.
const alphabetSize = 256

// spell returns a number from 1 to 999 in English words.
func spell(n int) string {
	small := strings.Fields("- one two three four five six seven eight nine ten eleven twelve thirteen fourteen " +
		"fifteen sixteen seventeen eighteen nineteen")
	tens := strings.Fields("- - twenty thirty forty fifty sixty seventy eighty ninety")
	var words []string
	if n >= 100 {
		words, n = append(words, small[n/100], "hundred"), n%100
	}
	if n >= 20 {
		words, n = append(words, tens[n/10]), n%10
	}
	if n > 0 {
		words = append(words, small[n])
	}
	return strings.Join(words, " ")
}

// shard returns one rank's text, a number a line. Rank r gets about r+1 times as much as rank 0.
func shard(rank, ranks int) string {
	var text strings.Builder
	first := rank * (rank + 1) / 2
	for n := 1; n < 1000; n++ {
		if place := n % (ranks * (ranks + 1) / 2); place >= first && place <= first+rank {
			text.WriteString(spell(n) + "\n")
		}
	}
	return text.String()
}
